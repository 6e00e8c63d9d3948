"""Users' data: from a file to rows, and from rows to tasks."""
