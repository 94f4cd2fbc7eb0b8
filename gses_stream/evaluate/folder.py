"""A run's folder: its scores so far, and in the end its table and its plot."""

import os
import secrets
import tempfile
import warnings
from pathlib import Path

from gses_stream.errors import OptionError, SetupError
from gses_stream.evaluate.likeness import differences, identity, told
from gses_stream.evaluate.plot import picture
from gses_stream.evaluate.results import FILE_NAME, Robustness

_TABLE, PLOT = "robustness.md", "robustness.png"
REMEDY = "Name another folder as out=, or delete that one to start afresh"


def earlier_run(folder: Path, wanted: Robustness) -> Robustness | None:
    """What the folder holds of this run. It refuses any other's, and files that are not a run's."""
    if not os.path.lexists(folder / FILE_NAME):
        if taken := [folder / name for name in (_TABLE, PLOT) if os.path.lexists(folder / name)]:
            raise OptionError(f"{taken[0]} exists, and would be overwritten. Name another folder as out=")
        return None
    earlier = Robustness.load(folder)
    if found := differences(identity(wanted), identity(earlier)):
        raise OptionError(f"this run is not the one in {folder}: {told(found)}. {REMEDY}")
    return earlier


def prepare(folder: Path, wanted: Robustness) -> Robustness | None:
    """Finds out now, and not after the first pass, whether the folder can be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OptionError(f"out must be a folder that can be written: {error}") from error
    return earlier_run(folder, wanted)


def _write_whole(path: Path, content: bytes) -> None:
    """An interruption leaves the old file or the new one."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def save(folder: Path, run: Robustness) -> None:
    earlier_run(folder, run)  # another job may have taken the folder meanwhile
    _write_whole(folder / FILE_NAME, run.to_json())
    if run.missing:
        return
    if not os.path.lexists(folder / _TABLE):
        _write_whole(folder / _TABLE, run.table().encode())
    if not os.path.lexists(folder / PLOT):
        try:
            _write_whole(folder / PLOT, picture([run], folder / PLOT))
        except SetupError as error:
            warnings.warn(f"{folder / PLOT} was not written. {error}", stacklevel=1)
