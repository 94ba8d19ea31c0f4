"""A checksum beside the output, which tells a person's edit of the output from a change of the input."""

import os
import zlib
from contextlib import suppress
from pathlib import Path


class OutputChecksum:
    """The CRC-32 of an output as a job last left it."""

    def __init__(self, out: Path) -> None:
        self._out, self._path = out, out.with_name(f".{out.name}.checksum")
        self._crc = 0

    def was_edited(self) -> bool:
        """Whether the output may hold something that no job wrote."""
        if not self._out.exists() or not self._out.stat().st_size:
            return False
        try:
            return self._path.read_bytes() != b"%08x" % _checksum_of(self._out)
        except OSError:
            return True

    def recompute(self) -> None:
        """Call this when the whole output has been written."""
        self._crc = _checksum_of(self._out)
        self.extend(b"")

    def extend(self, added: bytes) -> None:
        """Call this when bytes have been added to the output."""
        self._crc = zlib.crc32(added, self._crc)
        # Writing in place is quick and needs no disk space. A failure only costs a needless backup.
        with suppress(OSError), open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(b"%08x" % self._crc)


def _checksum_of(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while piece := file.read(2**20):
            checksum = zlib.crc32(piece, checksum)
    return checksum
