"""Parses trace files and writes timelines. `railsim.traces` turns parsed traces into workloads."""
