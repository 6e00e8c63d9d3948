"""Computing each distinct prefix once."""
