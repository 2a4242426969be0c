"""The studies, models and platforms that come with the tool."""

import json
from functools import cache
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent / "studies"


def studies() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.json"))}


@cache
def part(name: str) -> dict[str, Any]:
    parts: dict[str, Any] = json.loads((FOLDER / "parts" / f"{name}.json").read_text())
    return parts


def platform_name(name: str) -> str:
    """`P3` is `runpod-h100`; any other name is its own."""
    return str(part("aliases").get(name.upper(), name))
