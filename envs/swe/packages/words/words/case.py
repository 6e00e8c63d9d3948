"""Letter case and naming styles."""


def upper(text):
    """Return text in upper case."""
    return text.upper()


def lower(text):
    """Return text in lower case."""
    return text.lower()


def title(text):
    """Return text in title case."""
    return text.title()


def capitalize(text):
    """Return text capitalized."""
    return text.capitalize()


def camel(name):
    """Turn a snake_case name into camelCase."""
    head, *tail = name.split("_")
    return head + "".join(part.title() for part in tail)


def snake(name):
    """Turn a camelCase or PascalCase name into snake_case."""
    marked = "".join("_" + c.lower() if c.isupper() else c for c in name)
    return marked.lstrip("_")
