"""`export` and `push`, and what must stay private."""
