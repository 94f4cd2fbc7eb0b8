"""Says which extra brings a trainer that is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from gses_stream.errors import SetupError


@contextmanager
def from_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise SetupError(
            f"this adapter's trainer cannot be imported: {error}. In the gses_stream folder, "
            f"run `pip install '.[{extra}]'`."
        ) from error
