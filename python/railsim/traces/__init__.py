"""Turns the events that each rank recorded into one workload: paired, ordered and merged."""
