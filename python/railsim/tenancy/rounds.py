"""Plays one round of a job: a training step, a token of serving, or the job's workload."""

from typing import NamedTuple

from railsim._base.columns import Ints
from railsim.fabric import Cluster
from railsim.llm.placement import PlanPlacement
from railsim.serving.rounds import decoding_round
from railsim.tenancy.jobs import JobProgram
from railsim.tenancy.kinds import default_decode_pool, default_model, default_plan
from railsim.training.experts import ExpertOptions
from railsim.training.jobs import PlacedJob
from railsim.training.playback import simulate_step
from railsim.training.rank_map import RankMap
from railsim.workloads import Run, Settings, Simulator
from railsim.workloads.ops import Ops
from railsim.workloads.shortening import shortened


class PlayedRound(NamedTuple):
    time: float
    run: Run
    is_training_step: bool

    def loop(self) -> Ops:
        """Returns the round as ops that are quick to play many times."""
        return shortened(self.run, self.time) if self.is_training_step else self.run.workloads[0]


def serving_loop(program: JobProgram, cluster: Cluster, gpus: Ints) -> Ops:
    """Returns a serving job's loop, which depends on the rails of its GPUs."""
    model = program.model or default_model(program.kind, program.gpus)
    pool = default_decode_pool(model, program.gpus, cluster.domain.size, program.deepep)
    return decoding_round(cluster, model, pool, gpus)


def play_round(
    program: JobProgram, cluster: Cluster, settings: Settings, gpus: Ints
) -> PlayedRound:
    """Plays a whole round alone on these GPUs, exactly as `simulate` or `train_step` would."""
    simulator = Simulator(cluster, settings)
    if program.workload is not None:
        ops = program.workload.columns()
        run = simulator.play(ops.on_ranks(ops.gpus).on(gpus))
        return PlayedRound(run.time, run, is_training_step=False)
    if program.is_default_serving:
        run = simulator.play(serving_loop(program, cluster, gpus).on(gpus))
        return PlayedRound(run.time, run, is_training_step=False)
    domain_size = cluster.domain.size
    model = program.model or default_model(program.kind, program.gpus)
    plan = program.plan or default_plan(model, program.gpus, domain_size)
    # The scheduler has already chosen the GPUs, so the number of domains is not a limit here.
    inside = PlanPlacement.parse(plan.placement).degrees_inside(
        plan.degrees, domain_size, plan.n_gpus
    )
    rank_map = RankMap(plan, gpus.reshape(plan.degrees[::-1]), inside)
    step = simulate_step(PlacedJob.of(cluster, model, rank_map, ExpertOptions()), simulator)
    return PlayedRound(step.time, step.played.run, is_training_step=True)
