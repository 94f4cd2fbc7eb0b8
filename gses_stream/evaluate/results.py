"""A run as users hold it: saved, loaded, compared, tabled and plotted."""

import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Self

import msgspec

from gses_stream import options
from gses_stream.errors import DataError, OptionError
from gses_stream.evaluate.estimates import ClassLoss, Estimate, Quantity, changes, class_losses, estimates
from gses_stream.evaluate.likeness import conditions, differences, grid, told
from gses_stream.evaluate.plot import picture
from gses_stream.evaluate.scored import ScoredRun
from gses_stream.evaluate.table import markdown

FILE_NAME = "robustness.json"
FORMAT = "gses-stream robustness 1"


class Robustness(ScoredRun):
    """The scores that `gs.robustness` returns. Printing it shows its table.

    Each score is a dict by metric, such as `{"mAP": 41.2, "mAP50": 63.0}`.

    Attributes:
        name (str): The run's name in tables and plots.
        metrics (list[str]): The metrics' names.
        images (int | None): How many images each pass scored. It is `None` if a release before 0.6 finished the run.
        distortions (list[str]): The distortions that mPC is the mean over.
        held_out (list[str]): The held-out distortions that were scored too.
        severities (list[int]): The severities at which each distortion was scored.
        clean (dict[str, float]): The score on the clean images.
        scores (dict[str, dict[int, dict[str, float]]]): Every other score, as in `scores["fog"][3]["mAP"]`.
        settings (dict[str, Any]): What decided the scores, such as the seed and a fingerprint of the weights.
    """

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a saved run, which may be unfinished or from an earlier release.

        Args:
            path: The folder that was passed as `out`, or the `robustness.json` in it.
        """
        file = options.path("path", path)
        file = file / FILE_NAME if file.is_dir() else file
        try:
            run = msgspec.json.decode(file.read_bytes(), type=cls)
        except (OSError, msgspec.DecodeError, UnicodeError) as error:
            raise DataError(f"{file} cannot be read as the scores of gs.robustness: {error}") from error
        if run.format != FORMAT:
            raise DataError(f"{file} is in the format {run.format!r}, and this release reads {FORMAT!r}")
        cells = [scores for row in run.scores.values() for scores in row.values()]
        if any(list(scores) != run.metrics for scores in [run.clean, *cells]):
            raise DataError(f"{file} is damaged: some of its scores are not those of {run.metrics}")
        details = [run.clean_detail, *(detail for row in run.details.values() for detail in row.values())]
        if not all(each.fits(len(run.metrics), len(run.classes)) for each in details if each):
            raise DataError(f"{file} is damaged: some of its scores on resamples or for classes are missing")
        return run

    def to_json(self) -> bytes:
        """The contents of `robustness.json`. Only a finished run's has `mPC` and `rPC`."""
        fields, means = msgspec.structs.asdict(self), {} if self.missing else {"mPC": self.mpc, "rPC": self.rpc}
        bulk = {name: fields.pop(name) for name in ("classes", "clean_detail", "details")}  # last, for readers' sake
        return msgspec.json.format(msgspec.json.encode(fields | means | bulk)) + b"\n"

    def estimate(self, of: Quantity = "mPC") -> dict[str, Estimate]:
        """A score with its 95% bootstrap interval over the images, by metric.

        Args:
            of: `"clean"`, `"mPC"`, `"rPC"`, `"held_out"` for the held-out mean, or a list of distortions for theirs.
        """
        return estimates(self, of)

    def change_to(
        self, other: "Robustness", of: Quantity = "mPC", *, despite: Sequence[str] = ()
    ) -> dict[str, Estimate]:
        """Another run's score less this run's, with the 95% interval of that difference, by metric.

        Both runs were scored on the same resamples, so this interval is usually much narrower than their own.

        Args:
            other: A run that was scored alike.
            of: Which score, as in `estimate`.
            despite: The settings in which the runs may differ, as in `table`.
        """
        (first, second), _ = self._beside([other], despite)
        return changes(first, second, of)

    @property
    def class_losses(self) -> list[ClassLoss]:
        """What each class loses under the distortions, the greatest loss first.

        A class with no image or object is left out. The list is empty for a restorer, and if a release before 0.6
        made any of the passes.
        """
        return list(class_losses(self).values())

    def _beside(self, others: Iterable["Robustness"], despite: Sequence[str]) -> tuple[list["Robustness"], str]:
        """The runs, with only the held-out distortions that all have, and a note on how they are unlike."""
        runs, unlike = [self, *others], dict[str, str]()
        for other in runs[1:]:
            if not isinstance(other, Robustness):
                raise OptionError(f"a run can be compared with a gs.Robustness, not with {other!r}")
        known = dict.fromkeys(name for run in runs for name in conditions(run))
        named = despite if isinstance(despite, Iterable) and not isinstance(despite, str) else [despite]
        allowed = [options.choice("setting in despite=", name, known) for name in named]
        for first, second in itertools.combinations(runs, 2):
            refusal = f"{first.name!r} and {second.name!r} cannot be compared"
            if found := differences(grid(first), grid(second)):
                raise OptionError(f"{refusal}: {told(found)}")
            unlike |= (found := differences(conditions(first), conditions(second)))
            if refused := {name: text for name, text in found.items() if name not in allowed}:
                raise OptionError(f"{refusal}: {told(refused)}. If that is meant, pass despite={list(unlike)}")
        shared = [name for name in self.held_out if all(name in run.held_out for run in runs)]
        notes = [f"The runs differ in: {', '.join(unlike)}."] * bool(unlike)
        if any(len(run.held_out) > len(shared) for run in runs):
            notes.append("Held-out distortions that only some of the runs have are left out.")
        return [msgspec.structs.replace(run, held_out=shared) for run in runs], " ".join(notes)

    def table(self, *others: "Robustness", despite: Sequence[str] = ()) -> str:
        """The scores, their intervals and the classes that lose most, as Markdown that also lines up in a terminal.

        Args:
            *others: Runs to set beside this one. The table then has each distortion's mean in place of its
                severities, and each other run's change from this one.
            despite: The settings in which the runs may differ, such as `["size"]`. Runs that were not scored alike
                are otherwise refused, with an error that names those settings.
        """
        return markdown(*self._beside(others, despite))

    def plot(
        self, path: str | os.PathLike[str], *others: "Robustness", despite: Sequence[str] = (), overwrite: bool = False
    ) -> None:
        """Draw score against severity, with a panel for each distortion. It needs the `evaluate` extra.

        Args:
            path: The file to write. Its suffix picks the format, such as `.png`, `.svg` or `.pdf`.
            *others: Runs to draw beside this one.
            despite: The settings in which the runs may differ, as in `table`.
            overwrite: Replace the file if it exists. Otherwise that is an error.
        """
        file = options.path("path", path)
        if not options.flag("overwrite", overwrite) and os.path.lexists(file):
            raise OptionError(f"{file} exists; name another file, or pass overwrite=True")
        runs, note = self._beside(others, despite)
        file.write_bytes(picture(runs, file, note))

    def __str__(self) -> str:
        return f"{self.name!r}, with {len(self.missing)} passes left" if self.missing else self.table()
