"""The generators of the reasoning-gym library: puzzles with one reply and a grader each."""

from .env import ReasoningGym

__all__ = ["ReasoningGym"]
