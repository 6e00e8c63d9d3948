"""Integer arithmetic with + - * and brackets, by way of postfix notation."""

import operator
import re

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
PRECEDENCE = {"+": 1, "-": 1, "*": 2}


def is_number(token):
    """Return whether token is made of digits."""
    return token.isdigit()


def tokenize(text):
    """Split text into numbers, operators and brackets, all as strings."""
    return re.findall(r"\d+|[-+*()]", text)


def to_postfix(tokens):
    """Reorder infix tokens as postfix, without brackets. Operators associate to the left."""
    output, stack = [], []
    for token in tokens:
        if is_number(token):
            output.append(token)
        elif token == "(":
            stack.append(token)
        elif token == ")":
            while (top := stack.pop()) != "(":
                output.append(top)
        else:
            while stack and PRECEDENCE.get(stack[-1], 0) >= PRECEDENCE[token]:
                output.append(stack.pop())
            stack.append(token)
    return output + stack[::-1]


def run(tokens):
    """Return the value of a list of postfix tokens."""
    stack = []
    for token in tokens:
        if is_number(token):
            stack.append(int(token))
        else:
            right = stack.pop()
            stack.append(OPERATORS[token](stack.pop(), right))
    return stack.pop()


def evaluate(text):
    """Return the value of an infix expression."""
    return run(to_postfix(tokenize(text)))
