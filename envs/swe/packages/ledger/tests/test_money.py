from ledger import money


def test_show():
    assert money.show(-123456) == "-1,234.56"
    assert money.show(5) == "0.05"
    assert money.show(-70) == "-0.70"
    assert money.show(100) == "1.00"


def test_parse():
    assert money.parse("-1,234.5") == -123450
    assert money.parse("7") == 700
    assert money.parse("0.05") == 5
    assert money.parse("-0.70") == -70


def test_share():
    assert money.share(100, 3) == [34, 33, 33]
    assert money.share(6, 2) == [3, 3]
    assert money.share(2, 4) == [1, 1, 0, 0]
