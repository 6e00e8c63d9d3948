from almanac import dates


def test_is_leap():
    assert dates.is_leap(2024) is True
    assert dates.is_leap(2023) is False
    assert dates.is_leap(1900) is False
    assert dates.is_leap(2000) is True


def test_quarter():
    assert dates.quarter(1) == 1
    assert dates.quarter(3) == 1
    assert dates.quarter(4) == 2
    assert dates.quarter(12) == 4


def test_month_length():
    assert dates.month_length(2024, 2) == 29
    assert dates.month_length(2023, 2) == 28
    assert dates.month_length(2023, 9) == 30
    assert dates.month_length(2023, 8) == 31


def test_day_of_year():
    assert dates.day_of_year(2023, 1, 1) == 1
    assert dates.day_of_year(2024, 3, 1) == 61
    assert dates.day_of_year(2023, 12, 31) == 365


def test_next_day():
    assert dates.next_day(2024, 2, 28) == (2024, 2, 29)
    assert dates.next_day(2023, 2, 28) == (2023, 3, 1)
    assert dates.next_day(1999, 12, 31) == (2000, 1, 1)
