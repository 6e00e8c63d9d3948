"""Opening a run: its settings, its origins, its tasks and who plays them."""
