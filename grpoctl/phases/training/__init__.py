"""`train`, `sft` and `dpo`: the loop, what it learns from, and how it ends."""
