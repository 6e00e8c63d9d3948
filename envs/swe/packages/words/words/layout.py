"""Fitting text to a width."""


def shorten(text, width):
    """Cut text that is longer than width, so that it fits with "..." at its end."""
    if len(text) <= width:
        return text
    return text[: width - 3] + "..."


def wrap(text, width):
    """Return lines of at most width characters, filled greedily. A longer word gets its own line."""
    lines = []
    for word in text.split():
        if lines and len(lines[-1]) + 1 + len(word) <= width:
            lines[-1] += " " + word
        else:
            lines.append(word)
    return lines
