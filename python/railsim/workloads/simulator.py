"""The one way into the engine."""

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
from railsim.fabric.reach import neighbours, with_best_drain
from railsim.schedules import Schedule
from railsim.schedules.traffic import SWITCH
from railsim.workloads.assembly import Assembled, assemble, may_pause
from railsim.workloads.ops import Ops
from railsim.workloads.result import Result
from railsim.workloads.run import Run


class Simulator:
    """Plays checked workloads on one cluster.

    It keeps the tuner's trials, so a call that comes again on the same GPUs is not tuned again.
    Simulators that share `winners` also share what the tuner chose, for any GPUs.
    """

    def __init__(
        self, cluster: Cluster, settings: Settings | None = None, winners: Winners | None = None
    ) -> None:
        self.cluster, self.settings = cluster, settings or Settings()
        self._tuner = Tuner(cluster, self.settings, winners)
        self._shortest = None
        if self.settings.takes_detours and not cluster.is_clos:
            self._shortest = Simulator(cluster, replace(self.settings, routing="spray"), winners)

    @Progress("Simulating")
    def play(self, *workloads: Ops) -> Run:
        """Plays workloads that share the network."""
        if self._shortest is None:
            return self._tuned_and_played(workloads)
        return self._with_detours(workloads, self._shortest.play(*workloads))

    def play_alone(self, request: Request, algorithm: str | Schedule = "auto") -> Result:
        """Plays one collective with nothing beside it."""
        algorithm = check_algorithm(algorithm, request.op, len(request.gpus))
        if isinstance(algorithm, Schedule):
            operation = Operation(request.op, algorithm.root, algorithm.shares)
            request = replace(request, operation=operation)
        return Result(request, self.play(Ops.lone(request.call(algorithm), request.size)))

    def play_as(self, run: Run, ops: Ops, old_gpus: Ints, new_gpus: Ints) -> Run:
        """Plays a run's workload on other GPUs, with its schedules. `ops` names the new GPUs."""
        new_of = np.full(self.cluster.n_gpus + 1, SWITCH)
        new_of[old_gpus] = new_gpus
        patterns = [pattern.moved(new_of) for pattern in run.assembled.patterns]

        def play_on(cluster: Cluster) -> Run:
            lowered = lower(cluster, patterns, self.settings, run.assembled.tasks, may_pause([ops]))
            return self._run([ops], run.assembled._replace(patterns=patterns, lowered=lowered))

        return with_best_drain(self.cluster, play_on, lambda run: run.time)

    def time_to_finish(self, run: Run, moment: float) -> float:
        """How long this cluster takes for what is left of another cluster's run at a moment."""
        tasks, assembled = run.playback.tasks_left(moment), run.assembled
        pauses = may_pause(run.workloads)

        def time_on(cluster: Cluster) -> float:
            lowered = lower(cluster, assembled.patterns, self.settings, tasks, pauses)
            return play_tasks(lowered, tasks, assembled.protocols).time

        return with_best_drain(self.cluster, time_on, float)

    def candidates(self, call: Call) -> list[Candidate]:
        """The schedules that the tuner tries for a call. Each can be timed at any size."""
        return self._tuner.candidates(call)

    def _tuned_and_played(self, workloads: Sequence[Ops]) -> Run:
        def play_on(cluster: Cluster) -> Run:
            tuner = self._tuner if cluster is self.cluster else Tuner(cluster, self.settings)
            return self._run(workloads, _assembled_around_gaps(tuner, workloads))

        return with_best_drain(self.cluster, play_on, lambda run: run.time)

    def _with_detours(self, workloads: Sequence[Ops], shortest: Run) -> Run:
        """The run with detours, or the one on the `shortest` paths if that is no slower."""
        if sum(map(len, workloads)) == 1:
            detoured = self._tuned_and_played(workloads)
        else:
            # Planning detours for each algorithm that the tuner tries would take too long.
            assembled, drained = shortest.assembled, shortest.playback.lowered.cluster
            lowered = lower(drained, assembled.patterns, self.settings, assembled.tasks)
            detoured = self._run(workloads, assembled._replace(lowered=lowered))
        # Detours add latency, and can cross other calls. A switch takes them only where they pay.
        if detoured.time < shortest.time * (1 - 1e-9):
            return detoured
        lacks = detoured.playback.lowered.lacks_detours
        as_asked = replace(shortest.playback.lowered, settings=self.settings, lacks_detours=lacks)
        return replace(shortest, playback=replace(shortest.playback, lowered=as_asked))

    def _run(self, workloads: Sequence[Ops], assembled: Assembled) -> Run:
        playback = play_tasks(assembled.lowered, assembled.tasks, assembled.protocols)
        return Run(self.cluster, tuple(workloads), assembled, playback)


def _assembled_around_gaps(tuner: Tuner, workloads: Sequence[Ops]) -> Assembled:
    """A choice that suits one group may have no route for another of its shape.

    Then the groups near the gap choose for themselves, and if that is not enough, all do.
    """
    by_itself = np.zeros(tuner.cluster.n_gpus, np.bool_)
    has_one_group = sum(len(call.groups) for ops in workloads for call in ops.calls) == 1
    while True:
        try:
            return assemble(tuner, workloads, by_itself)
        except NoRouteError as error:
            near = neighbours(tuner.cluster, np.array(error.gpus, np.int64))
            if has_one_group or by_itself[near].all():
                raise
            by_itself[slice(None) if by_itself.any() else near] = True
