"""Stable hashes. Stored runs depend on these values, so they never change."""

import hashlib
import json


def content_id(*content: object) -> str:
    """Sixteen hex digits that depend only on JSON-like `content`: a good task id."""
    text = json.dumps(content, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def derive_seed(*content: object) -> int:
    """A 63-bit seed for the random stream that `content` names."""
    return int(content_id(*content), 16) >> 1
