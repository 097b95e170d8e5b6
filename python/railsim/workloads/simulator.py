"""The simulator, through which every workload reaches the engine."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from railsim._base.columns import Ints
from railsim._base.errors import NoRouteError
from railsim._base.progress import Progress
from railsim.collectives.algorithms.operation import Operation
from railsim.collectives.candidates import Candidate
from railsim.collectives.request import Call, Request, check_algorithm
from railsim.collectives.tuner import Tuner, Winners
from railsim.engine.lowering import lower
from railsim.engine.playback import play_tasks
from railsim.engine.settings import Settings
from railsim.fabric import Cluster
from railsim.fabric.reach import gpus_in_same_domains, with_best_drain
from railsim.schedules import Schedule
from railsim.schedules.traffic import SWITCH
from railsim.workloads.assembly import Assembled, assemble, follows_pauses
from railsim.workloads.ops import Ops
from railsim.workloads.result import Result
from railsim.workloads.run import Run


class Simulator:
    """Plays checked workloads on one cluster.

    A simulator caches the tuner's work, so a call that recurs on the same GPUs is not routed again.
    Simulators that share `winners` also reuse each other's choices on other GPUs.
    """

    def __init__(
        self, cluster: Cluster, settings: Settings | None = None, winners: Winners | None = None
    ) -> None:
        self.cluster = cluster
        self.settings = settings or Settings()
        self._tuner = Tuner(cluster, self.settings, winners)
        self._on_shortest_paths = None
        if self.settings.takes_detours and not cluster.is_clos:
            self._on_shortest_paths = Simulator(
                cluster, replace(self.settings, routing="spray"), winners
            )

    @Progress("Simulating")
    def play(self, *workloads: Ops) -> Run:
        """Plays workloads that share the network."""
        if self._on_shortest_paths is None:
            return self._tune_and_play(workloads)
        return self._with_detours(workloads, self._on_shortest_paths.play(*workloads))

    def play_alone(self, request: Request, algorithm: str | Schedule = "auto") -> Result:
        """Plays one collective that has the cluster to itself."""
        algorithm = check_algorithm(algorithm, request.op, len(request.gpus))
        if isinstance(algorithm, Schedule):
            operation = Operation(request.op, algorithm.root, algorithm.shares)
            request = replace(request, operation=operation)
        return Result(request, self.play(Ops.single(request.call(algorithm), request.size)))

    def replay_on_other_gpus(self, run: Run, ops: Ops, old_gpus: Ints, new_gpus: Ints) -> Run:
        """Plays a run's schedules on other GPUs. `ops` is the run's workload on the new GPUs."""
        new_gpu = np.full(self.cluster.n_gpus + 1, SWITCH)
        new_gpu[old_gpus] = new_gpus
        patterns = [pattern.moved(new_gpu) for pattern in run.assembled.patterns]

        def play_on(cluster: Cluster) -> Run:
            lowered = lower(
                cluster, patterns, self.settings, run.assembled.tasks, follows_pauses([ops])
            )
            return self._play_assembled(
                [ops], run.assembled._replace(patterns=patterns, lowered=lowered)
            )

        return with_best_drain(self.cluster, play_on, lambda run: run.time)

    def time_to_finish(self, run: Run, moment: float) -> float:
        """Returns how long this cluster takes to finish another cluster's run from `moment`."""
        tasks = run.playback.tasks_left(moment)
        assembled = run.assembled
        pauses = follows_pauses(run.workloads)

        def time_on(cluster: Cluster) -> float:
            lowered = lower(cluster, assembled.patterns, self.settings, tasks, pauses)
            return play_tasks(lowered, tasks, assembled.protocols).time

        return with_best_drain(self.cluster, time_on, float)

    def candidates(self, call: Call) -> list[Candidate]:
        """Returns the schedules that the tuner tries for a call. Each can be timed at any size."""
        return self._tuner.candidates(call)

    def _tune_and_play(self, workloads: Sequence[Ops]) -> Run:
        def play_on(cluster: Cluster) -> Run:
            tuner = self._tuner if cluster is self.cluster else Tuner(cluster, self.settings)
            return self._play_assembled(workloads, _assemble_with_retries(tuner, workloads))

        return with_best_drain(self.cluster, play_on, lambda run: run.time)

    def _with_detours(self, workloads: Sequence[Ops], shortest: Run) -> Run:
        """Returns the run with detours if it is faster, and otherwise the `shortest` run."""
        if sum(map(len, workloads)) == 1:
            detoured = self._tune_and_play(workloads)
        else:
            # Planning detours for each algorithm that the tuner tries would take too long.
            assembled = shortest.assembled
            drained = shortest.playback.lowered.cluster
            lowered = lower(drained, assembled.patterns, self.settings, assembled.tasks)
            detoured = self._play_assembled(workloads, assembled._replace(lowered=lowered))
        # Detours add latency and can collide with other calls, so they are taken only if they gain.
        if detoured.time < shortest.time * (1 - 1e-9):
            return detoured
        lowered = replace(
            shortest.playback.lowered,
            settings=self.settings,
            lacks_detours=detoured.playback.lowered.lacks_detours,
        )
        return replace(shortest, playback=replace(shortest.playback, lowered=lowered))

    def _play_assembled(self, workloads: Sequence[Ops], assembled: Assembled) -> Run:
        playback = play_tasks(assembled.lowered, assembled.tasks, assembled.protocols)
        return Run(self.cluster, tuple(workloads), assembled, playback)


def _assemble_with_retries(tuner: Tuner, workloads: Sequence[Ops]) -> Assembled:
    """Assembles the workloads, and tunes groups separately where a shared choice has no route.

    A choice that suits one group may have no route for another group of the same shape. The groups
    in the domains that lack the route are then tuned separately. If that fails too, all groups are.
    """
    is_tuned_separately = np.zeros(tuner.cluster.n_gpus, np.bool_)
    has_one_group = sum(len(call.groups) for ops in workloads for call in ops.calls) == 1
    while True:
        try:
            return assemble(tuner, workloads, is_tuned_separately)
        except NoRouteError as error:
            near = gpus_in_same_domains(tuner.cluster, np.array(error.gpus, np.int64))
            if has_one_group or is_tuned_separately[near].all():
                raise
            if is_tuned_separately.any():
                is_tuned_separately[:] = True
            else:
                is_tuned_separately[near] = True
