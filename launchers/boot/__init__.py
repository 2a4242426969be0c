"""Scripts that run on the machine, where there is only a shell and Python 3.10 or newer."""

from importlib.resources import files


def script(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")
