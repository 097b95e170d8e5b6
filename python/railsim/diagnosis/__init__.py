"""Judges whether measured runs are healthy, and finds what makes a run or a fabric slow."""
