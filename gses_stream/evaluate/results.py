"""A run as users hold it: saved, loaded, compared, tabled and plotted."""

import os
from collections.abc import Iterable
from typing import Any, Self

import msgspec

from gses_stream import options
from gses_stream.errors import DataError, OptionError
from gses_stream.evaluate.plot import picture
from gses_stream.evaluate.scored import ScoredRun
from gses_stream.evaluate.table import markdown

FILE_NAME = "robustness.json"
FORMAT = "gses-stream robustness 1"


class Robustness(ScoredRun):
    """What `gs.robustness` returns. `scores[distortion][severity]`, `clean`, `mpc` and `rpc` are dicts by metric."""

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
        return markdown(self._beside(others))

    def plot(self, path: str | os.PathLike[str], *others: "Robustness", overwrite: bool = False) -> None:
        """Draw score against severity for this run and any others. The suffix picks the file's format."""
        file = options.path("path", path)
        if os.path.lexists(file) and not options.flag("overwrite", overwrite):
            raise OptionError(f"{file} exists; name another file, or pass overwrite=True")
        file.write_bytes(picture(self._beside(others), file.suffix.removeprefix(".").lower()))

    def __str__(self) -> str:
        return f"{self.name!r}, with {len(self.missing)} passes left" if self.missing else self.table()


def differences(first: dict[str, Any], second: dict[str, Any]) -> str:
    names = [name for name in first | second if first.get(name) != second.get(name)]
    return "; ".join(f"{name} is {first.get(name)!r} against {second.get(name)!r}" for name in names)
