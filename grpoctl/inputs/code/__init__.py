"""Users' code: finding it, loading it, hashing it and handing it to another process."""
