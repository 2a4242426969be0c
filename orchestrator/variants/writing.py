"""Writing the user's outputs whole or not at all, and for their eyes only."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from pysam.libcbgzf import BGZFile

from orchestrator.files import replacing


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
