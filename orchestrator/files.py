"""Hashing files, and writing them so that a crash or a full disk leaves nothing half-written."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256_by_name(folder: Path) -> dict[str, str]:
    """Of a folder's files, less hidden ones, which file managers leave behind."""
    return {path.name: sha256(path) for path in sorted(folder.glob("[!.]*")) if path.is_file()}


def checkpoint_sha256(path: Path) -> str:
    """Such a file is many gigabytes, so one command reads it once."""
    facts = path.stat()
    return _remembered_sha256(path.resolve(), facts.st_size, facts.st_ctime_ns)


@cache
def _remembered_sha256(path: Path, size: int, changed: int) -> str:
    """`size` and `changed` only tell the cache that the file is another one now."""
    return sha256(path)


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


def make_inside(home: Path, folder: Path) -> None:
    """Never makes `home` itself again, which would split a moved run between two places."""
    inner = home
    for part in folder.relative_to(home).parts:
        inner /= part
        inner.mkdir(exist_ok=True)


def whole_lines(data: bytes) -> bytes:
    return data[: data.rfind(b"\n") + 1]


class AppendLog:
    """A file that only grows. What cannot be written waits in memory for the next `flush`.

    That goes for a full disk, and for as long as the folder `home` is not where it was.
    """

    def __init__(self, path: Path, home: Path) -> None:
        self.path, self._home = path, home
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
            make_inside(self._home, self.path.parent)
            with self.path.open("ab", buffering=0) as file:
                while self._waiting:
                    del self._waiting[: file.write(self._waiting)]
                os.fsync(file.fileno())
        except OSError:
            return False
        return True
