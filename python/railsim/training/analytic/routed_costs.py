"""The cost of each collective of a step, from playing it alone, where no formula gives it."""

import numpy as np

from railsim._base.columns import Ints
from railsim.llm.volumes import boundary_size
from railsim.training.analytic.alpha_beta import AlphaBeta
from railsim.training.analytic.costs import Costs, usual_calls
from railsim.training.calls import StepCalls
from railsim.training.dag import NONE, Dag
from railsim.training.jobs import Job
from railsim.workloads import Simulator

# A second size this near the first gives the slope under the same algorithm and protocol.
_A_LITTLE_MORE = 1.001


def routed_costs(job: Job, replicas: Job, simulator: Simulator) -> Costs:
    """By stage, for one group of the job's replicas. All stages make a call at once."""
    calls = StepCalls(job)

    def cost_of(by_stage: Ints, size: float) -> AlphaBeta:
        dag = Dag()
        usual = dag.add(by_stage, 0, size)
        larger = dag.add(by_stage, 0, size * _A_LITTLE_MORE)
        dag.wait(larger[:, None], usual)
        run = simulator.play(dag.ops("one call", calls.calls, ("",)))
        took = (run.finish - run.start)[:, None]
        per_byte = (took[larger] - took[usual]) / (size * (_A_LITTLE_MORE - 1))
        return AlphaBeta(per_byte, took[usual] - per_byte * size)

    collectives = {}
    for group, op, sizes in usual_calls(replicas.plans):
        by_stage, size = calls.collective(replicas, group, op), float(np.max(sizes))
        if size and by_stage[0] != NONE:
            collectives[group, op] = cost_of(by_stage, size)
    if job.plan.pp == 1:
        return Costs(collectives)
    stage, size = np.arange(job.plan.pp - 1), float(np.max(boundary_size(replicas.plans)))
    sends = cost_of(calls.sends(replicas, stage, stage + 1), size)
    quickest, slowest = (
        AlphaBeta(*(float(np.ravel(term)[pick(sends.of(size))]) for term in sends))
        for pick in (np.argmin, np.argmax)
    )
    return Costs(collectives, send_inside=quickest, send_across=slowest)
