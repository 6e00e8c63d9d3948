from units import roman


def test_to_roman():
    assert roman.to_roman(4) == "IV"
    assert roman.to_roman(38) == "XXXVIII"
    assert roman.to_roman(1994) == "MCMXCIV"
    assert roman.to_roman(3549) == "MMMDXLIX"


def test_from_roman():
    assert roman.from_roman("IX") == 9
    assert roman.from_roman("LXXVII") == 77
    assert roman.from_roman("CDXLIV") == 444
    assert roman.from_roman("MMXXVI") == 2026
