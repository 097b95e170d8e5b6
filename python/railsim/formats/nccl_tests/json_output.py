"""Converts the JSON that nccl-tests writes with `-J` into the lines of an ordinary log."""

import json
import re
from collections.abc import Iterator
from typing import Any

from railsim._base.errors import InputError

_MAX_DEVICES = 2**21
_OBJECT = re.compile(r'\s*\{(?=\s*").*?"(?:results|args)"', re.DOTALL)


def is_json(text: str) -> bool:
    return bool(_OBJECT.match(text))


def printed_lines(text: str) -> list[str]:
    try:
        return list(_lines(json.loads(text)))
    except json.JSONDecodeError as error:
        problem = f"its JSON breaks off at line {error.lineno}, column {error.colno}"
    except KeyError as error:
        problem = f"its JSON has no {error}"
    except (TypeError, ValueError, AttributeError, OverflowError, RecursionError):
        problem = "its JSON has a value of the wrong kind"
    raise InputError(f"{problem}. Use a whole file from the -J option of nccl-tests, or its log.")


def _lines(report: dict[str, Any]) -> Iterator[str]:
    # The environment may hold secrets, so only NCCL's settings are passed on.
    yield from (entry for entry in report.get("env", []) if entry.startswith("NCCL_"))
    yield from map(str, report.get("args", [])[:1])
    yield from _device_lines(report.get("config", {}))
    yield from filter(None, map(_row_line, report["results"]))
    yield f"# Out of bounds values : {report.get('out_of_bounds', {}).get('count', 0)}"
    yield from (f"NCCL WARN {error}" for error in report.get("errors", []) if error)


def _device_lines(config: dict[str, Any]) -> Iterator[str]:
    """Yields a line for every rank. The JSON lists only the first GPU of each process."""
    processes = config.get("devices", [])
    gpus_per_process = int(config.get("nthreads", 1)) * int(config.get("ngpus", 1))
    if gpus_per_process * len(processes) > _MAX_DEVICES:
        raise ValueError
    for process in processes:
        for rank in range(process["rank"], process["rank"] + gpus_per_process):
            yield (
                f"Rank {rank} Group {process.get('group', 0)} Pid {process.get('pid', 0)} "
                f"on {process['hostname']} device 0 [] {process.get('device_info', '')}"
            )


def _row_line(result: dict[str, Any]) -> str:
    halves = [
        _half_row(half) for name in ("out_of_place", "in_place") if (half := result.get(name))
    ]
    call = [result["size"], result["count"], result["type"], result.get("redop", "")]
    return " ".join(map(str, [*call, result.get("root", ""), *halves])) if halves else ""


def _half_row(half: dict[str, Any]) -> str:
    time = half.get("time") or half.get("cpu_time", 0)
    wrong = half.get("nwrong")
    check = "N/A" if wrong is None else f"{float(wrong):.0f}"
    rates = " ".join(f"{float(half[name]):.2f}" for name in ("alg_bw", "bus_bw"))
    return f"{float(time):.3f} {rates} {check}"
