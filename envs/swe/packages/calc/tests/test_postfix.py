from calc import postfix


def test_is_number():
    assert postfix.is_number("42") is True
    assert postfix.is_number("+") is False


def test_tokenize():
    assert postfix.tokenize("12*(3 - 4)") == ["12", "*", "(", "3", "-", "4", ")"]
    assert postfix.tokenize(" ") == []


def test_to_postfix():
    assert postfix.to_postfix(list("1+2*3")) == list("123*+")
    assert postfix.to_postfix(list("(1+2)*3")) == list("12+3*")
    assert postfix.to_postfix(list("5-2-1")) == list("52-1-")


def test_run():
    assert postfix.run(["12", "4", "-"]) == 8
    assert postfix.run(list("123*+")) == 7
    assert postfix.run(["9"]) == 9


def test_evaluate():
    assert postfix.evaluate("2 * (10 - 3) + 1") == 15
    assert postfix.evaluate("10 - 3 - 2") == 5
