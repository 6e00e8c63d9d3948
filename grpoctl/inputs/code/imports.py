"""The user's own modules that a file imports, found by reading its source."""

import ast
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...core.seeds import content_id


def imports_hash(files: Iterable[Path]) -> str | None:
    """Hash the modules beside or below `files` that those import, directly or not. None where there are none."""
    modules = {module for file in files for module in _imported(file) - {file}}
    hashes = sorted(hashlib.sha256(module.read_bytes()).hexdigest() for module in modules)
    return content_id(hashes) if hashes else None


def _imported(script: Path) -> set[Path]:
    found, unread = {script}, [script]
    while unread:
        fresh = {module for module in _named_in(unread.pop(), script.parent) if module.is_file()} - found
        found |= fresh
        unread += fresh
    return found


def _named_in(file: Path, root: Path) -> Iterator[Path]:
    """Each file that an import statement of `file` could load, with `root` on the import path."""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # Loading it will say so.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
            for alias in node.names:
                path = file.joinpath(*[".."] * level).resolve() if level else root
                for part in filter(None, f"{package}.{alias.name}".split(".")):
                    path /= part
                    yield from (path / "__init__.py", path.with_suffix(".py"))
