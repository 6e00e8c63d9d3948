"""Conversions between units."""


def metres(kilometres):
    """Return kilometres times 1000."""
    return kilometres * 1000


def inches(feet):
    """Return feet times 12."""
    return feet * 12


def kilograms(grams):
    """Return grams divided by 1000."""
    return grams / 1000


def speed(distance, time):
    """Return distance divided by time."""
    return distance / time


def fahrenheit(celsius):
    """Convert degrees Celsius to Fahrenheit."""
    return celsius * 9 / 5 + 32


def percent(part, whole):
    """Return part as a percentage of whole."""
    return 100 * part / whole


def file_size(count):
    """Format bytes in B, KiB, MiB or GiB, with one decimal except for B: 1536 is "1.5 KiB"."""
    if count < 1024:
        return f"{count} B"
    for unit in ("KiB", "MiB", "GiB"):
        count /= 1024
        if count < 1024:
            break
    return f"{count:.1f} {unit}"
