"""Writing files so that a crash or a full disk leaves nothing half-written."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A private scratch file that becomes `path` only if the block finishes."""
    scratch = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        scratch.touch(mode=0o600)
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_whole(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_whole(path, json.dumps(value, indent=2) + "\n")


def whole_lines(data: bytes) -> bytes:
    return data[: data.rfind(b"\n") + 1]


class AppendLog:
    """A file that only grows. What a full disk refuses waits in memory for the next `flush`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        self._waiting = bytearray()

    def recover(self) -> bytes:
        """What an earlier process wrote, less a torn last line."""
        if not self.path.exists():
            return b""
        kept = whole_lines(self.path.read_bytes())
        self.size = len(kept)
        os.truncate(self.path, self.size)
        return kept

    def append(self, data: bytes) -> bool:
        self._waiting += data
        self.size += len(data)
        return self.flush()

    def flush(self) -> bool:
        """Whether everything is on disk."""
        if not self._waiting:
            return True
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab", buffering=0) as file:
                while self._waiting:
                    del self._waiting[: file.write(self._waiting)]
                os.fsync(file.fileno())
        except OSError:
            return False
        return True
