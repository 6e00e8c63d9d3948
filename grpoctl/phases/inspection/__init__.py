"""`runs`, `show`, `sql` and `check`."""
