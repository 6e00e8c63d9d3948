"""Encodings and check digits."""


def zigzag(n):
    """Map 0, -1, 1, -2, 2, ... to 0, 1, 2, 3, 4, ..."""
    return 2 * n if n >= 0 else -2 * n - 1


def to_varint(n):
    """Encode n as bytes of 7 bits each, lowest first. All bytes but the last have their top bit set."""
    encoded = bytearray()
    while n > 127:
        encoded.append(n & 127 | 128)
        n >>= 7
    return bytes([*encoded, n])


def from_varint(data):
    """Decode the number that to_varint wrote at the start of data, ignoring what follows."""
    n = 0
    for place, byte in enumerate(data):
        n |= (byte & 127) << 7 * place
        if byte < 128:
            break
    return n


def passes_luhn(digits):
    """Return whether a string of digits has a valid Luhn check digit."""
    total = 0
    for place, digit in enumerate(reversed(digits)):
        value = int(digit) * (2 if place % 2 else 1)
        total += value - 9 if value > 9 else value
    return total % 10 == 0
