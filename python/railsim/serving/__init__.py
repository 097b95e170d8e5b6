"""Inference serving: latency, throughput and cost, on any fabric."""

from railsim.llm.deployment import Deployment
from railsim.serving.calls import serve
from railsim.serving.requests import read_requests, request_mix
from railsim.serving.result import Served
from railsim.serving.search import Deployments, best_deployments

__all__ = [
    "Deployment",
    "Deployments",
    "Served",
    "best_deployments",
    "read_requests",
    "request_mix",
    "serve",
]
