"""Inference serving: latency, throughput and cost, on any fabric."""

from railsim.llm.deployment import Deployment
from railsim.serving.calls import serve
from railsim.serving.requests import read_requests, request_mix
from railsim.serving.result import Served

__all__ = ["Deployment", "Served", "read_requests", "request_mix", "serve"]
