"""The Python functions that start runs: from keywords and objects to settings."""
