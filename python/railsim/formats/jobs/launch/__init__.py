"""Finds the command with which a script starts a job, its flags, and its count of processes."""
