"""The errors that a user can mend. The command line prints them without a traceback."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_LISTED_NAMES = 5


class GsesError(Exception):
    """The base class of this package's errors. Catch it to catch them all."""


class OptionError(GsesError, ValueError):
    """An argument or a loaded state is wrong. It is also a `ValueError`.

    The argument may have the wrong type, be out of range, or have no effect together with the other arguments.
    """


class DataError(GsesError):
    """Source files or shards are missing, damaged or inconsistent, or their server cannot be reached."""


class SampleError(DataError):
    """One sample cannot be read."""

    def __init__(self, message: str, number: int = -1) -> None:
        super().__init__(message)
        self.number = number


class SetupError(GsesError, ImportError):
    """A package that the job needs is missing. The message says what to install. It is also an `ImportError`."""


def some_of(names: Sequence[object]) -> str:
    return ", ".join(map(repr, names[:_LISTED_NAMES])) + (", ..." if len(names) > _LISTED_NAMES else "")


def require(module: str, reason: str) -> None:
    """Say what to install if `module` is absent."""
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise SetupError(
            f"{reason}, and {error.name} is not installed. In the gses_stream folder, run `pip install '.[cuda13]'` "
            "for CUDA 13, `pip install '.[cuda12]'` for CUDA 12, or `pip install '.[cpu]'` without a GPU."
        ) from error


@contextmanager
def from_extra(extra: str, subject: str = "this adapter's trainer") -> Iterator[None]:
    """Say which extra brings what the block fails to import."""
    try:
        yield
    except ImportError as error:
        raise SetupError(
            f"{subject} cannot be imported: {error}. In the gses_stream folder, run `pip install '.[{extra}]'`."
        ) from error
