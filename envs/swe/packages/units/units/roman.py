"""Roman numerals."""

VALUES = {"M": 1000, "CM": 900, "D": 500, "CD": 400, "C": 100, "XC": 90, "L": 50, "XL": 40}
VALUES |= {"X": 10, "IX": 9, "V": 5, "IV": 4, "I": 1}


def to_roman(n):
    """Write a number from 1 to 3999 as a Roman numeral."""
    numeral = ""
    for symbol, value in VALUES.items():
        count, n = divmod(n, value)
        numeral += symbol * count
    return numeral


def from_roman(numeral):
    """Return the value of a well-formed Roman numeral."""
    n = 0
    for symbol, value in VALUES.items():
        while numeral.startswith(symbol):
            n += value
            numeral = numeral[len(symbol) :]
    return n
