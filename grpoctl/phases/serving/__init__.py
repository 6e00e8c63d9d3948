"""Talking to a checkpoint: `serve` for programs, and `chat` for a person."""
