from almanac import clock


def test_seconds():
    assert clock.seconds(2) == 120
    assert clock.seconds(0.5) == 30


def test_days():
    assert clock.days(2) == 14
    assert clock.days(52) == 364


def test_elapsed():
    assert clock.elapsed(3, 10) == 7
    assert clock.elapsed(5, 5) == 0


def test_is_morning():
    assert clock.is_morning(11) is True
    assert clock.is_morning(12) is False
    assert clock.is_morning(0) is True


def test_to_minutes():
    assert clock.to_minutes("09:30") == 570
    assert clock.to_minutes("00:00") == 0
    assert clock.to_minutes("23:59") == 1439


def test_to_time():
    assert clock.to_time(570) == "09:30"
    assert clock.to_time(1445) == "00:05"
    assert clock.to_time(-1) == "23:59"


def test_twelve_hour():
    assert clock.twelve_hour(0) == "12 am"
    assert clock.twelve_hour(9) == "9 am"
    assert clock.twelve_hour(12) == "12 pm"
    assert clock.twelve_hour(15) == "3 pm"
