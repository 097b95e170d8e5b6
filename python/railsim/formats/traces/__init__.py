"""The files of traces and timelines, as tables of events. `railsim.traces` makes them workloads."""
