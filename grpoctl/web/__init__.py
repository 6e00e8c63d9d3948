"""The live page: its routes, and the questions that they answer."""
