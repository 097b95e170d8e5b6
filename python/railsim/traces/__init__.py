"""Matches, orders and merges the events that each rank recorded into one workload."""
