"""Writes one reproducible tar file, and notes where each member lies."""

import tarfile
from typing import BinaryIO

from gses_stream.store import layout

END_BYTES = 2 * tarfile.BLOCKSIZE


class TarWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.checksum = layout.Checksum()
        self.size = 0

    def add(self, name: str, content: bytes) -> tuple[int, int, int]:
        """Returns the fields of a `layout.MEMBER`."""
        header = tarfile.TarInfo(name)
        header.size = len(content)
        self._write(header.tobuf(tarfile.USTAR_FORMAT))
        offset = self.size
        self._write(content)
        self._write(bytes(-len(content) % tarfile.BLOCKSIZE))
        return offset, len(content), layout.checksum(content)

    def finish(self) -> None:
        self._write(bytes(END_BYTES))

    def _write(self, content: bytes) -> None:
        self._file.write(content)
        self.checksum.update(content)
        self.size += len(content)
