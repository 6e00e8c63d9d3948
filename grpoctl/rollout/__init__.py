"""Playing and grading episodes."""
