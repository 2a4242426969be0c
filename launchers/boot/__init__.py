"""Scripts that run on the machine, where there is only a shell and Python 3.10 or newer."""

import re
from importlib.resources import files


def script(name: str) -> str:
    """Without its lines of comment, as providers allow only so much text."""
    text = files(__name__).joinpath(name).read_text(encoding="utf-8")
    return re.sub(r"^ *#.*\n", "", text, flags=re.MULTILINE)
