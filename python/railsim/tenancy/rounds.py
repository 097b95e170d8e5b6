"""One round of what a job repeats: a training step, a token of serving, or its own workload."""

from typing import NamedTuple

from railsim._base.columns import Ints
from railsim.fabric import Cluster
from railsim.llm.placement import Placement
from railsim.serving.rounds import decoding_round
from railsim.tenancy.jobs import Program
from railsim.tenancy.kinds import usual_decode_pool, usual_model, usual_plan
from railsim.training.experts import ExpertOptions
from railsim.training.jobs import Job
from railsim.training.playback import simulate_step
from railsim.training.rank_map import RankMap
from railsim.workloads import Run, Settings, Simulator
from railsim.workloads.ops import Ops
from railsim.workloads.shortening import shortened


class Round(NamedTuple):
    time: float
    run: Run
    is_a_step: bool

    def loop(self) -> Ops:
        """Its ops in a form that is quick to play many times."""
        return shortened(self.run, self.time) if self.is_a_step else self.run.workloads[0]


def serving_on(program: Program, cluster: Cluster, gpus: Ints) -> Ops:
    """A serving job's loop, which suits itself to the rails of its GPUs."""
    model = program.model or usual_model(program.kind, program.gpus)
    usual = usual_decode_pool(model, program.gpus, cluster.domain.size, program.deepep)
    return decoding_round(cluster, model, usual, gpus)


def played_whole(program: Program, cluster: Cluster, settings: Settings, gpus: Ints) -> Round:
    """A round alone on these GPUs, just as `simulate` or `train_step` would play it."""
    simulator, size = Simulator(cluster, settings), cluster.domain.size
    if program.workload is not None:
        ops = program.workload.columns()
        run = simulator.play(ops.on_ranks(ops.gpus).on(gpus))
        return Round(run.time, run, is_a_step=False)
    if program.is_usual_serving:
        run = simulator.play(serving_on(program, cluster, gpus).on(gpus))
        return Round(run.time, run, is_a_step=False)
    model = program.model or usual_model(program.kind, program.gpus)
    plan = program.plan or usual_plan(model, program.gpus, size)
    # The scheduler has chosen the GPUs, so the count of domains limits nothing here.
    inside = Placement.parse(plan.placement).settled(plan.degrees, size, plan.n_gpus)
    rank_map = RankMap(plan, gpus.reshape(plan.degrees[::-1]), inside)
    step = simulate_step(Job.of(cluster, model, rank_map, ExpertOptions()), simulator)
    return Round(step.time, step.played.run, is_a_step=True)
