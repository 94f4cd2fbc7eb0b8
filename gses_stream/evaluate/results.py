"""A run's scores, and the means that the paper reports."""

import os
import statistics
from collections.abc import Iterable
from typing import Any, Self

import msgspec

from gses_stream import options
from gses_stream.errors import DataError, OptionError

FILE_NAME = "robustness.json"
FORMAT = "gses-stream robustness 1"
Scores = dict[str, float]  # by metric
Cell = tuple[str, int]  # a distortion and a severity


class Robustness(msgspec.Struct, kw_only=True):
    """What `gs.robustness` returns. `scores[distortion][severity]`, `clean`, `mpc` and `rpc` are dicts by metric."""

    format: str
    name: str
    metrics: list[str]
    distortions: list[str]  # those that mPC is the mean over
    held_out: list[str]
    severities: list[int]
    settings: dict[str, Any]
    clean: Scores = {}
    scores: dict[str, dict[int, Scores]] = {}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a run's folder, or its JSON file."""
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
        return run

    def to_json(self) -> bytes:
        """An unfinished run has no mPC or rPC."""
        means = {} if self.missing else {"mPC": self.mpc, "rPC": self.rpc}
        return msgspec.json.format(msgspec.json.encode(msgspec.structs.asdict(self) | means)) + b"\n"

    @property
    def missing(self) -> list[Cell]:
        """What an interrupted run has yet to score."""
        cells = ((name, severity) for name in self.distortions + self.held_out for severity in self.severities)
        return [(name, severity) for name, severity in cells if severity not in self.scores.get(name, ())]

    def mean(self, distortions: Iterable[str]) -> Scores:
        """Over these distortions and all severities. It is empty if they are."""
        if missing := self.missing:
            raise DataError(f"the run {self.name!r} has {len(missing)} passes left; call gs.robustness again")
        cells = [self.scores[name][severity] for name in distortions for severity in self.severities]
        return {metric: statistics.fmean(cell[metric] for cell in cells) for metric in self.metrics if cells}

    @property
    def mpc(self) -> Scores:
        """The mean over distortions and severities. The held-out distortions never count."""
        return self.mean(self.distortions)

    @property
    def rpc(self) -> Scores:
        """mPC over the clean score. A metric whose clean score is 0 has none."""
        return {metric: mean / self.clean[metric] for metric, mean in self.mpc.items() if self.clean[metric]}

    def _beside(self, others: Iterable["Robustness"]) -> list["Robustness"]:
        def basis(run: Robustness) -> dict[str, Any]:
            cells = {"distortions": sorted(run.distortions + run.held_out), "severities": sorted(run.severities)}
            return {"dataset": run.settings.get("dataset"), "metrics": run.metrics} | cells

        runs = [self, *others]
        for other in runs[1:]:
            if not isinstance(other, Robustness):
                raise OptionError(f"a run can be compared with a gs.Robustness, not with {other!r}")
            if found := differences(basis(self), basis(other)):
                raise OptionError(f"{self.name!r} and {other.name!r} cannot be compared: {found}")
        return runs

    def table(self, *others: "Robustness") -> str:
        """As Markdown: each severity of this run, or else each distortion's mean beside the other runs'."""
        from gses_stream.evaluate.table import markdown

        return markdown(self._beside(others))

    def plot(self, path: str | os.PathLike[str], *others: "Robustness", overwrite: bool = False) -> None:
        """Draw score against severity for this run and any others. The suffix picks the file's format."""
        from gses_stream.evaluate.plot import picture

        file = options.path("path", path)
        if os.path.lexists(file) and not options.flag("overwrite", overwrite):
            raise OptionError(f"{file} exists; name another file, or pass overwrite=True")
        file.write_bytes(picture(self._beside(others), file.suffix.removeprefix(".").lower()))

    def __str__(self) -> str:
        return f"{self.name!r}, with {len(self.missing)} passes left" if self.missing else self.table()


def differences(first: dict[str, Any], second: dict[str, Any]) -> str:
    names = [name for name in first | second if first.get(name) != second.get(name)]
    return "; ".join(f"{name} is {first.get(name)!r} against {second.get(name)!r}" for name in names)
