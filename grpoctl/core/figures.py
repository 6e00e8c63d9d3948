"""Numbers as people read them, in the terminal, the report and the card."""

import json
import re


def number(value: float | None, form: str = ".3f") -> str:
    """Format a number. A percentage gets the digits that tell it from 0% and 100%: 499 of 500 is 99.8%."""
    if value is None:
        return ""
    if not (percent := re.fullmatch(r"\.(\d)%", form)) or not 1e-9 < value < 1 - 1e-9:
        return format(value, form)
    texts = (f"{value:.{digits}%}" for digits in range(int(percent[1]), 10))
    return next(text for text in texts if 0 < float(text.removesuffix("%")) < 100)


def interval(mean: float | None, low: float | None = None, high: float | None = None, form: str = ".3f") -> str:
    return number(mean, form) + (f" [{number(low, form)}, {number(high, form)}]" if low is not None else "")


def setting(value: object) -> str:
    """A setting's value as `--set` takes it."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
