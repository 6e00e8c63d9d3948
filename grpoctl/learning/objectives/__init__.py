"""What a learner minimises. A new objective is a file here, with its formula in `losses.py`. Start at `sft.py`."""
