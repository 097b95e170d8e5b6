"""The collective library: algorithms, the backends that run them, and the tuner that chooses."""
