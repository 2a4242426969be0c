"""Sends files to a machine, which checks each one's hash before it takes its name."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from launchers.boot.runner import BLOCK
from launchers.errors import Refused
from launchers.ssh import ANSWER_SECONDS, RemoteRunner

# sshd lets a channel have only 2 MiB on its way, so a distant machine is fed through several.
CHANNELS = 6
SMALLEST_PART = 16 << 20
SLOWEST_HASHING = 20e6  # bytes a second


def upload(
    runner: RemoteRunner, another: Callable[[], RemoteRunner], path: Path, file: str, sha256: str
) -> None:
    """Does nothing if an earlier call sent the whole file."""
    try:
        size = path.stat().st_size
        if not runner.call("wants", file=file, size=size):
            return
        part = max(SMALLEST_PART, -(-size // CHANNELS))

        def send(through: RemoteRunner, offset: int) -> None:
            length = min(part, size - offset)
            through.write(file, offset, length, _blocks(path, offset, length))

        def send_beside(offset: int) -> None:
            with closing(another()) as through:
                send(through, offset)

        with ThreadPoolExecutor(CHANNELS) as pool:
            others = pool.map(send_beside, range(part, size, part))
            send(runner, 0)
            list(others)
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}") from error
    runner.call("accept", file=file, sha256=sha256, seconds=ANSWER_SECONDS + size / SLOWEST_HASHING)


def _blocks(path: Path, offset: int, length: int) -> Iterator[bytes]:
    with path.open("rb") as source:
        source.seek(offset)
        for done in range(0, length, BLOCK):
            yield source.read(min(BLOCK, length - done))
