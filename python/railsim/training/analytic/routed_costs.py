"""Measures the cost of each collective by playing it alone, on networks that no formula covers."""

import numpy as np

from railsim._base.columns import Ints
from railsim.llm.volumes import activation_size
from railsim.training.analytic.alpha_beta import AlphaBeta
from railsim.training.analytic.costs import TrafficCosts, typical_collectives
from railsim.training.calls import StepCalls
from railsim.training.dag import NONE, DagBuilder
from railsim.training.jobs import PlacedJob
from railsim.workloads import Simulator

# Each call is played again at a size that is larger by this factor, to find the time per byte. The
# sizes are close, so that both get the same algorithm and protocol.
_SIZE_STEP = 1.001


def routed_costs(job: PlacedJob, replicas: PlacedJob, simulator: Simulator) -> TrafficCosts:
    """Costs each stage's traffic for one group of replicas. All stages make each call at once."""
    calls = StepCalls(job)

    def measure(call_by_stage: Ints, size: float) -> AlphaBeta:
        dag = DagBuilder()
        typical = dag.add(call_by_stage, 0, size)
        larger = dag.add(call_by_stage, 0, size * _SIZE_STEP)
        dag.wait(larger[:, None], typical)
        run = simulator.play(dag.build("one call", calls.calls, ("",)))
        seconds = (run.finish - run.start)[:, None]
        per_byte = (seconds[larger] - seconds[typical]) / (size * (_SIZE_STEP - 1))
        return AlphaBeta(per_byte, seconds[typical] - per_byte * size)

    collectives = {}
    for group, op, sizes in typical_collectives(replicas.plans):
        call_by_stage = calls.collective(replicas, group, op)
        size = float(np.max(sizes))
        if size and call_by_stage[0] != NONE:
            collectives[group, op] = measure(call_by_stage, size)
    if job.plan.pp == 1:
        return TrafficCosts(collectives)

    senders = np.arange(job.plan.pp - 1)
    size = float(np.max(activation_size(replicas.plans)))
    sends = measure(calls.sends(replicas, senders, senders + 1), size)

    def send_from(stage: np.intp) -> AlphaBeta:
        return AlphaBeta(*(float(np.ravel(term)[stage]) for term in sends))

    # The fastest send stands for those within a domain, and the slowest for those between domains.
    return TrafficCosts(
        collectives,
        send_inside=send_from(np.argmin(sends.seconds(size))),
        send_across=send_from(np.argmax(sends.seconds(size))),
    )
