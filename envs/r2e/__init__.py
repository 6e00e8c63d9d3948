"""From an issue to a patch, in the images of R2E-Gym."""

from .env import R2e

__all__ = ["R2e"]
