"""Anyone's OpenEnv server."""

from .env import OpenEnv

__all__ = ["OpenEnv"]
