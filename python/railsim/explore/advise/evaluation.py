"""What one design costs, and how fast it runs the workload."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from railsim._base.columns import Floats, floats
from railsim._base.notes import merge_notes
from railsim.explore.advise.candidates import CandidateDesign
from railsim.explore.advise.inputs import ScenarioInputs
from railsim.explore.advise.workload.part import PartTiming, WorkloadPart


class DesignBill(NamedTuple):
    """The lines of a bill, and the notes on their prices. An empty bill is a free network."""

    lines: tuple[dict[str, Any], ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def dollars(self) -> float:
        return float(sum(line["dollars"] for line in self.lines))

    @property
    def watts(self) -> float:
        return float(sum(line["watts"] for line in self.lines))

    def with_servers(self, design: CandidateDesign, inputs: ScenarioInputs) -> "DesignBill":
        """Turns a network's bill into the whole cluster's. The first line is for the GPUs."""
        servers = inputs.ownership.servers(design.domain, design.gpus)
        return self._replace(lines=(*servers, *self.lines))


@dataclass(frozen=True, eq=False)
class Performance:
    """How fast a design runs a whole workload."""

    timings: Mapping[WorkloadPart, PartTiming]
    amounts: Mapping[WorkloadPart, float]
    """The units of work in each part."""

    @cached_property
    def seconds_by_draw(self) -> Floats:
        """The time for the whole workload in each draw, including the time lost to failures."""
        return floats(sum(self._seconds_of(part) for part in self.timings))

    @property
    def seconds(self) -> float:
        return float(self.seconds_by_draw.mean())

    @property
    def never_placed(self) -> int:
        return sum(timing.never_placed for timing in self.timings.values())

    @property
    def goodput(self) -> float:
        return self.mean_over_time({part: timing.goodput for part, timing in self.timings.items()})

    @property
    def idle_gpus(self) -> int:
        idle_by_part = {part: timing.idle_gpus for part, timing in self.timings.items()}
        return round(self.mean_over_time(idle_by_part))

    @property
    def metrics(self) -> dict[str, float]:
        """Every metric of any part, as a mean over the parts that have that metric."""
        values_by_name: dict[str, dict[WorkloadPart, float]] = {}
        for part, timing in self.timings.items():
            for name, value in timing.metrics.items():
                values_by_name.setdefault(name, {})[part] = value
        return {name: self.mean_over_time(values) for name, values in values_by_name.items()}

    @property
    def choices(self) -> dict[str, Any]:
        """Every choice of any part, as the first part that has that choice made it."""
        return dict(ChainMap(*(timing.choices for timing in self.timings.values())))

    def mean_over_time(self, values: Mapping[WorkloadPart, float]) -> float:
        """Averages the parts' values, weighted by the time that each part takes."""
        weights = [self._seconds_of(part).mean() for part in values]
        return float(np.average(list(values.values()), weights=weights))

    def _seconds_of(self, part: WorkloadPart) -> Floats:
        timing = self.timings[part]
        return self.amounts[part] * timing.seconds / timing.goodput


@dataclass(frozen=True, eq=False)
class DesignEvaluation:
    """A design that has been priced and timed under some inputs."""

    design: CandidateDesign
    bill: DesignBill
    """It includes the servers."""
    performance: Performance
    inputs: ScenarioInputs

    @property
    def electricity_dollars(self) -> float:
        return self.inputs.ownership.electricity(self.bill.watts)

    @property
    def gpu_dollars(self) -> float:
        return float(self.bill.lines[0]["dollars"])

    @property
    def network_dollars(self) -> float:
        """The price of the network, including the NICs."""
        return self.bill.dollars - self.gpu_dollars

    @cached_property
    def lifetime_dollars(self) -> float:
        return lifetime_dollars(self.bill, self.inputs)

    @property
    def output_per_dollar(self) -> float:
        """The work that a dollar buys over the cluster's life. Designs are ranked by this."""
        return work_for_a_dollar(self.performance.seconds, self.lifetime_dollars, self.inputs)

    @property
    def runs_everything(self) -> bool:
        return not self.performance.never_placed

    @property
    def notes(self) -> tuple[str, ...]:
        timings = self.performance.timings.values()
        return merge_notes(*(timing.notes for timing in timings), self.bill.notes)

    def __str__(self) -> str:
        return str(self.design)


def lifetime_dollars(bill: DesignBill, inputs: ScenarioInputs) -> float:
    """Adds the electricity to the price. A free cluster costs a cent, so that speed ranks it."""
    return max(bill.dollars + inputs.ownership.electricity(bill.watts), 0.01)


def work_for_a_dollar(seconds: float, dollars: float, inputs: ScenarioInputs) -> float:
    """Returns a cluster's lifetime output per dollar, if the workload takes it so many seconds."""
    return inputs.mix.output * inputs.ownership.seconds / seconds / dollars


def best_first(evaluations: list[DesignEvaluation]) -> list[DesignEvaluation]:
    """Ranks designs by their output per dollar. Those that cannot run everything come last."""

    def rank(evaluation: DesignEvaluation) -> tuple[bool, float]:
        # With nine digits, designs that differ only by rounding are equal, and keep their order.
        rounded = float(format(evaluation.output_per_dollar, ".9g"))
        return not evaluation.runs_everything, -rounded

    return sorted(evaluations, key=rank)
