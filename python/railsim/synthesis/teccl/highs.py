"""Solves a problem with HiGHS, within a time limit and in a way that Ctrl-C can stop.

HiGHS checks its clock and its interrupt flag only between phases, which last seconds on a large
problem. So a large problem goes to a child process, which can be killed. The child runs this file,
and the file therefore imports nothing from railsim.
"""

import pickle
import sys
import threading
import time
from collections.abc import Callable
from subprocess import PIPE, Popen
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_MAX_NONZEROS_IN_PROCESS = 100_000
_CHILD_STARTUP_SECONDS = 0.5
_SECONDS_TO_STOP = 0.05


class HighsProblem(NamedTuple):
    """Maximize gain · x, with 0 ≤ x ≤ `upper` and `row_lower` ≤ A x ≤ `row_upper`.

    `offsets`, `column` and `value` give the matrix A in compressed sparse row format.
    """

    gain: Floats
    upper: Floats
    is_integer: NDArray[np.bool_]
    row_lower: Floats
    row_upper: Floats
    offsets: NDArray[np.int64]
    column: NDArray[np.int64]
    value: Floats
    start: Floats | None
    """A solution to start from."""
    options: dict[str, Any]


class HighsSolution(NamedTuple):
    x: Floats
    is_optimal: bool


def solve(problem: HighsProblem, seconds: float) -> HighsSolution | None:
    """Returns the best solution found in time, or None if no feasible solution was found."""
    if seconds <= 0:
        return None
    if len(problem.value) <= _MAX_NONZEROS_IN_PROCESS:
        return _solve_in_process(problem, seconds)
    return _solve_in_child(problem, seconds)


def _solve_in_child(problem: HighsProblem, seconds: float) -> HighsSolution | None:
    deadline = time.monotonic() + seconds
    child_seconds = max(0.9 * seconds - _CHILD_STARTUP_SECONDS, 0.01)
    # Only plain tuples are pickled, because the child knows this file's classes under another name.
    question = pickle.dumps((tuple(problem), child_seconds))
    child = Popen([sys.executable, "-P", __file__], stdin=PIPE, stdout=PIPE, stderr=PIPE)
    outputs: list[bytes] = []
    if not _run_until(lambda: outputs.extend(child.communicate(question)), child.kill, deadline):
        return None
    stdout, stderr = outputs
    if child.returncode:
        raise RuntimeError(f"HiGHS ended abnormally: {stderr.decode(errors='replace')[-500:]}")
    answer = pickle.loads(stdout)
    return HighsSolution(*answer) if answer else None


def _solve_in_process(
    problem: HighsProblem, seconds: float, overtime: float = _SECONDS_TO_STOP
) -> HighsSolution | None:
    """Solves in a thread, which is abandoned if it runs more than `overtime` seconds too long."""
    import highspy

    solver: Any = highspy.Highs()  # type: ignore[no-untyped-call, unused-ignore]
    deadline = time.monotonic() + seconds
    options = {"output_flag": False, "time_limit": 0.85 * seconds} | problem.options
    for name, value in options.items():
        solver.setOptionValue(name, value)
    solver.passModel(
        len(problem.gain),
        len(problem.row_upper),
        len(problem.value),
        int(highspy.MatrixFormat.kRowwise),
        int(highspy.ObjSense.kMaximize),
        0.0,
        problem.gain,
        np.zeros_like(problem.upper),
        problem.upper,
        problem.row_lower,
        problem.row_upper,
        problem.offsets.astype(np.int32),
        problem.column.astype(np.int32),
        problem.value,
        problem.is_integer.astype(np.int32),
    )
    if problem.start is not None:
        count = len(problem.start)
        solver.setSolution(count, np.arange(count, dtype=np.int32), problem.start)
    solver.HandleUserInterrupt = True
    if not _run_until(solver.run, solver.cancelSolve, deadline + overtime):
        return None
    if solver.getInfo().primal_solution_status != highspy.kSolutionStatusFeasible:
        return None
    is_optimal = solver.getModelStatus() == highspy.HighsModelStatus.kOptimal
    return HighsSolution(np.array(solver.getSolution().col_value), is_optimal)


def _run_until(work: Callable[[], object], stop: Callable[[], object], deadline: float) -> bool:
    """Runs `work` in a thread, and returns whether it finished by the deadline.

    If it is late or the user interrupts, `stop` is called and the thread is not waited for.
    """
    worker = threading.Thread(target=work)
    is_done = False
    try:
        worker.start()
        while not is_done and time.monotonic() < deadline:
            worker.join(0.02)
            is_done = not worker.is_alive()
    finally:
        if not is_done:
            stop()
    return is_done


def _serve_parent() -> None:
    """Solves the problem on standard input. The parent kills this process if it is late."""
    fields, seconds = pickle.load(sys.stdin.buffer)
    solution = _solve_in_process(HighsProblem(*fields), seconds, overtime=float("inf"))
    pickle.dump(tuple(solution) if solution else None, sys.stdout.buffer)


if __name__ == "__main__":
    _serve_parent()
