"""Statistics, plots and the model card."""
