import pytest

from spans.diary import Diary


@pytest.fixture
def diary():
    diary = Diary()
    diary.bookings += [(2, 4), (5, 8)]
    return diary


def test_is_free(diary):
    assert diary.is_free((4, 5)) is True
    assert diary.is_free((7, 9)) is False


def test_book(diary):
    assert diary.book((0, 2)) is True
    assert diary.bookings == [(0, 2), (2, 4), (5, 8)]


def test_book_refused(diary):
    assert diary.book((3, 6)) is False
    assert diary.bookings == [(2, 4), (5, 8)]


def test_first_free(diary):
    assert diary.first_free(2) == (0, 2)
    assert diary.first_free(3) == (8, 11)
    assert diary.first_free(1, earliest=3) == (4, 5)
