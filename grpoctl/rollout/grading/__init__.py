"""From an episode to its reward: reward functions in their workers, and a judge."""
