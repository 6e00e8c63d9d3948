from words import case


def test_upper():
    assert case.upper("abc") == "ABC"
    assert case.upper("Go 2") == "GO 2"


def test_lower():
    assert case.lower("ABC") == "abc"
    assert case.lower("Go 2") == "go 2"


def test_title():
    assert case.title("red fox") == "Red Fox"
    assert case.title("OWL") == "Owl"


def test_capitalize():
    assert case.capitalize("red fox") == "Red fox"
    assert case.capitalize("OWL") == "Owl"


def test_camel():
    assert case.camel("max_line_width") == "maxLineWidth"
    assert case.camel("size") == "size"


def test_snake():
    assert case.snake("maxLineWidth") == "max_line_width"
    assert case.snake("FileName") == "file_name"
    assert case.snake("size") == "size"
