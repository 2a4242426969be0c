"""Writing what a launcher keeps on the user's machine."""

import os
from pathlib import Path


def write_private(path: Path, content: bytes) -> None:
    """Write a file that appears whole, and that only its owner can ever read."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    draft.touch(mode=0o600)
    draft.write_bytes(content)
    draft.replace(path)
