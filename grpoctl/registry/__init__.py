"""The home: the SQLite registry and its files. The only room with SQL."""
