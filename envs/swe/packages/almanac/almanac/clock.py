"""Times of day and durations."""


def seconds(minutes):
    """Return minutes times 60."""
    return minutes * 60


def days(weeks):
    """Return weeks times 7."""
    return weeks * 7


def elapsed(start, end):
    """Return end minus start."""
    return end - start


def is_morning(hour):
    """Return whether hour is less than 12."""
    return hour < 12


def to_minutes(time):
    """Return the minutes since midnight of a time such as "09:30"."""
    hours, minutes = time.split(":")
    return int(hours) * 60 + int(minutes)


def to_time(minutes):
    """Format minutes since midnight as "HH:MM", wrapping round at 24 hours."""
    hours, minutes = divmod(minutes % 1440, 60)
    return f"{hours:02}:{minutes:02}"


def twelve_hour(hour):
    """Name an hour from 0 to 23 on the twelve-hour clock: 0 is "12 am" and 15 is "3 pm"."""
    suffix = "am" if hour < 12 else "pm"
    return f"{hour % 12 or 12} {suffix}"
