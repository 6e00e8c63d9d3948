"""What a run takes from the user's rows and tasks."""
