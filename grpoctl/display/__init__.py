"""Messages and progress for a person, in a terminal, a log file or a notebook."""
