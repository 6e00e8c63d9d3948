"""The Gregorian calendar."""


def is_leap(year):
    """Return whether year is a leap year."""
    return year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)


def quarter(month):
    """Return the quarter, 1 to 4, of a month from 1 to 12."""
    return (month + 2) // 3


def month_length(year, month):
    """Return the number of days in a month."""
    if month == 2:
        return 29 if is_leap(year) else 28
    return 30 if month in (4, 6, 9, 11) else 31


def day_of_year(year, month, day):
    """Return the day's number in its year, counting 1 January as 1."""
    return sum(month_length(year, earlier) for earlier in range(1, month)) + day


def next_day(year, month, day):
    """Return the following date as (year, month, day)."""
    if day < month_length(year, month):
        return year, month, day + 1
    if month < 12:
        return year, month + 1, 1
    return year + 1, 1, 1
