"""Numbers as they are written in the terminal and in the report."""


def scientific(value: float) -> str:
    mantissa, exponent = f"{value:.3e}".split("e")
    return f"{mantissa}e{int(exponent)}" if value else "0"


def near_one(value: float) -> str:
    """A correlation, with enough digits to tell it from 1."""
    return f"{value:.{6 if 0.9999 < value < 1 else 5}f}"
