"""Answers questions that take many runs, with sweeps, comparisons and the advisor."""
