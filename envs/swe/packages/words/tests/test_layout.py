from words import layout


def test_shorten():
    assert layout.shorten("harbour", 7) == "harbour"
    assert layout.shorten("lighthouse", 8) == "light..."
    assert layout.shorten("", 5) == ""


def test_wrap():
    assert layout.wrap("a bb ccc dd", 4) == ["a bb", "ccc", "dd"]
    assert layout.wrap("to lighthouse we", 5) == ["to", "lighthouse", "we"]
    assert layout.wrap("", 9) == []
