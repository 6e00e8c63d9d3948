"""Amounts in whole cents."""


def show(cents):
    """Format cents with two decimals and thousands commas: -123456 is "-1,234.56"."""
    whole, part = divmod(abs(cents), 100)
    return f"{'-' if cents < 0 else ''}{whole:,}.{part:02}"


def parse(text):
    """Return the cents in an amount such as "-1,234.5" or "7"."""
    whole, _, part = text.replace(",", "").lstrip("-").partition(".")
    cents = int(whole) * 100 + int(part.ljust(2, "0"))
    return -cents if text.startswith("-") else cents


def share(cents, people):
    """Split cents into near-equal whole parts that add up, larger parts first."""
    each, extra = divmod(cents, people)
    return [each + 1] * extra + [each] * (people - extra)
