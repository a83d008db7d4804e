"""Framework-independent compression algorithms, in NumPy."""
