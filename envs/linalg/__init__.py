"""Tool calling: chain matrix tools to answer a question."""

from .env import Linalg

__all__ = ["Linalg"]
