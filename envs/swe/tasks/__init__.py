"""Making tasks from a project: reading it, installing what its tests need, and mining it."""
