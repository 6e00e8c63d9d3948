"""Splitting, joining and testing text."""


def strip(text):
    """Return text stripped of surrounding whitespace."""
    return text.strip()


def split(text):
    """Return text split into words."""
    return text.split()


def join(words):
    """Return words joined with spaces."""
    return " ".join(words)


def concat(a, b):
    """Return a followed by b."""
    return a + b


def repeat(text, n):
    """Return text repeated n times."""
    return text * n


def starts_with(text, prefix):
    """Return whether text starts with prefix."""
    return text.startswith(prefix)


def ends_with(text, suffix):
    """Return whether text ends with suffix."""
    return text.endswith(suffix)


def count_words(text):
    """Return the number of words in text."""
    return len(text.split())


def is_palindrome(text):
    """Return whether text equals its reverse."""
    return text == text[::-1]
