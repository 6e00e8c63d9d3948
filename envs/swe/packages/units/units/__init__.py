"""Units and numerals."""
