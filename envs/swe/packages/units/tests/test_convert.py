from units import convert


def test_metres():
    assert convert.metres(3) == 3000
    assert convert.metres(0.5) == 500


def test_inches():
    assert convert.inches(3) == 36
    assert convert.inches(0.5) == 6


def test_kilograms():
    assert convert.kilograms(2000) == 2
    assert convert.kilograms(250) == 0.25


def test_speed():
    assert convert.speed(100, 4) == 25
    assert convert.speed(3, 2) == 1.5


def test_fahrenheit():
    assert convert.fahrenheit(100) == 212
    assert convert.fahrenheit(0) == 32
    assert convert.fahrenheit(-40) == -40


def test_percent():
    assert convert.percent(1, 4) == 25
    assert convert.percent(6, 3) == 200


def test_file_size():
    assert convert.file_size(1023) == "1023 B"
    assert convert.file_size(1536) == "1.5 KiB"
    assert convert.file_size(1048576) == "1.0 MiB"
    assert convert.file_size(2**41) == "2048.0 GiB"
