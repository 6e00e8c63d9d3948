"""Money and accounts."""
