"""`sweep`: training runs that differ in some settings, of which the worse half is paused after each round."""
