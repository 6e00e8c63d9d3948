"""Rows that were given in memory. Each set is stored once, by its hash, and serves every run that names it."""

import hashlib
from pathlib import Path

from .files import whole
from .home import Home


def store_rows(home: Home, jsonl: bytes) -> Path:
    path = home.rows / f"{hashlib.sha256(jsonl).hexdigest()[:16]}.jsonl"
    with whole(path) as temporary:
        temporary.write_bytes(jsonl)
    return path
