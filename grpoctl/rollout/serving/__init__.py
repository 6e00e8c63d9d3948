"""Answering clients outside a run, for `serve` and `chat`: their requests share batches, and replies stream."""
