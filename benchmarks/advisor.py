"""How long the advisor takes, and what pruning saves. Each search starts with cold caches."""

import time
from functools import partial
from typing import Any

import railsim as rs
from timing import in_a_fresh_process

TWO_DESIGNS: dict[str, Any] = {
    "domains": "gb300-nvl72",
    "networks": ["rail-only", "rail-optimized"],
    "technology": "infiniband",
    "oversubscriptions": 1,
    "planes": 1,
    "rails": [None],
}
SEARCHES: list[tuple[str, int, dict[str, Any]]] = [
    ("llama3-70b", 1024, {}),
    ("llama3-70b", 1024, {"prune": False}),
    ("llama3-405b", 16_384, {}),
    ("gpt-1t", 16_384, {}),
    ("qwen3-235b-a22b", 16_384, {}),
    ("deepseek-v3", 16_384, {}),
    ("deepseek-v3", 9216, TWO_DESIGNS),
    ("gpt-1t", 32_768, {}),
]


def time_search(model: str, gpus: int, options: dict[str, Any]) -> str:
    began = time.perf_counter()
    began_on_cpu = time.process_time()
    designs = rs.advise(model, gpus=gpus, **options)
    seconds = time.perf_counter() - began
    on_cpu = time.process_time() - began_on_cpu
    count = designs.height + designs.ruled_out.height
    return (
        f"{model:16}{gpus:7,} GPUs  {designs.height:3} of {count:3} designs timed  "
        f"{seconds:5.1f} s  {on_cpu:5.1f} CPU s  {designs['design'][0]}"
    )


if __name__ == "__main__":
    for search in SEARCHES:
        print(in_a_fresh_process(partial(time_search, *search)), flush=True)
