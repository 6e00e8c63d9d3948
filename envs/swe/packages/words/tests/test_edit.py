from words import edit


def test_strip():
    assert edit.strip("  a b ") == "a b"
    assert edit.strip("\tx\n") == "x"


def test_split():
    assert edit.split("a  b c") == ["a", "b", "c"]
    assert edit.split("") == []


def test_join():
    assert edit.join(["a", "b"]) == "a b"
    assert edit.join([]) == ""


def test_concat():
    assert edit.concat("sun", "set") == "sunset"
    assert edit.concat("", "x") == "x"


def test_repeat():
    assert edit.repeat("ab", 3) == "ababab"
    assert edit.repeat("x", 0) == ""


def test_starts_with():
    assert edit.starts_with("sunset", "sun") is True
    assert edit.starts_with("sunset", "set") is False


def test_ends_with():
    assert edit.ends_with("sunset", "set") is True
    assert edit.ends_with("sunset", "sun") is False


def test_count_words():
    assert edit.count_words("one  two three") == 3
    assert edit.count_words("") == 0


def test_is_palindrome():
    assert edit.is_palindrome("level") is True
    assert edit.is_palindrome("label") is False
