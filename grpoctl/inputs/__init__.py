"""Users' data files, and finding environments and rewards."""
