"""Small arithmetic."""
