"""From what a user asked for to the settings of a run."""
