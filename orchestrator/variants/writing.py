"""Writing the user's outputs whole or not at all, and for their eyes only."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from pysam.libcbgzf import BGZFile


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


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """Replaces `path`, in bgzip if its name says so, which both gzip and tabix read."""
    with replacing(path) as scratch:
        if path.suffix.lower() in (".gz", ".bgz"):
            with BGZFile(str(scratch.absolute()), "wb", None) as compressed:
                yield cast(BinaryIO, compressed)
        else:
            with scratch.open("wb") as plain:
                yield plain
