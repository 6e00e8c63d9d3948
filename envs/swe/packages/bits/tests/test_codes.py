from bits import codes


def test_zigzag():
    assert codes.zigzag(0) == 0
    assert codes.zigzag(-1) == 1
    assert codes.zigzag(2) == 4
    assert codes.zigzag(-64) == 127


def test_to_varint():
    assert codes.to_varint(0) == b"\x00"
    assert codes.to_varint(127) == b"\x7f"
    assert codes.to_varint(300) == b"\xac\x02"
    assert codes.to_varint(16384) == b"\x80\x80\x01"


def test_from_varint():
    assert codes.from_varint(b"\x05") == 5
    assert codes.from_varint(b"\xac\x02") == 300
    assert codes.from_varint(b"\x80\x01\x07") == 128


def test_passes_luhn():
    assert codes.passes_luhn("79927398713") is True
    assert codes.passes_luhn("79927398710") is False
    assert codes.passes_luhn("59") is True
    assert codes.passes_luhn("95") is False
