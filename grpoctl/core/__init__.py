"""The nouns that every room shares. No torch and no I/O."""
