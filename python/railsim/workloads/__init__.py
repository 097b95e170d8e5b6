"""Workloads, and the `Simulator` that plays them. No other package reaches the engine."""

from railsim.engine.settings import Settings
from railsim.workloads.calls import all_to_all_v, collective, play
from railsim.workloads.concurrent import concurrent
from railsim.workloads.result import Result
from railsim.workloads.run import Run
from railsim.workloads.simulate import simulate
from railsim.workloads.simulator import Simulator
from railsim.workloads.workload import Workload

__all__ = [
    "Result",
    "Run",
    "Settings",
    "Simulator",
    "Workload",
    "all_to_all_v",
    "collective",
    "concurrent",
    "play",
    "simulate",
]
