"""How long the host takes to launch a layer's kernels. Where it is the slower, the GPU waits."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from railsim.llm.kernels import at_least
from railsim.llm.operators import Operators, Passes
from railsim.llm.pipeline import FORWARD
from railsim.llm.plan_table import Amount
from railsim.llm.segments import Block, Segment, beside_exchanges, busy_seconds, exchanged_bytes

# A backward pass launches a kernel for the inputs' gradients, and another for the weights'.
_BACKWARD_LAUNCHES = 2


@dataclass(frozen=True, eq=False)
class Host:
    """The host's seconds in one layer, for each plan."""

    operators: Operators

    def launching(self, parts: Iterable[Passes]) -> Amount:
        """In a forward pass. A CUDA graph replays all of these kernels in one launch."""
        if self.operators.plans.common.cuda_graphs != "none":
            return 0.0
        return sum(part.launches for part in parts) * self.operators.kernels.software.host_launch

    def dispatching(self) -> Amount:
        """To route a forward pass's tokens, and to weave the pass into another microbatch's."""
        plans, software = self.operators.plans, self.operators.kernels.software
        plan, seconds = plans.common, self.operators.dispatcher.host_pass
        if plan.cuda_graphs == "full":
            return 0.0
        if plan.cuda_graphs == "partial":
            seconds = seconds * software.ungraphed_share
        if plan.drops_tokens:
            seconds = seconds * software.padded_share
        return seconds + software.host_overlap * ((plans.ep > 1) & ("ep" in plan.overlap))

    def layer(self, attention: Amount, mlp: Amount, way: int) -> Amount:
        """A whole pass, given the forward pass's seconds. What is recomputed is launched again."""
        if way != FORWARD:
            attention = attention * (_BACKWARD_LAUNCHES + self.operators.plans.recomputes_layers)
            mlp = mlp * (_BACKWARD_LAUNCHES + self.operators.plans.recomputes_mlp)
        return self.operators.host(attention + mlp)


def with_waits(recomputed: Block, own: Block, host: Amount) -> tuple[Block, Block]:
    """Both parts of a layer's pass, with the seconds in which the GPU waits for the host.

    The host is late now and then even if it needs less time than the compute, and those stalls
    hide nothing. If it needs more, the GPU waits for longer, and tokens move during that further
    wait. An all-to-all then delays the layer only by what outlasts it.
    """
    busy, exchanged = busy_seconds(recomputed + own), exchanged_bytes(recomputed + own)
    in_all, with_stalls = at_least(busy, host), at_least(busy, np.minimum(host, busy))
    behind = (in_all - with_stalls) * (exchanged > 0)
    stalls = Segment(in_all - busy - behind)
    if not np.any(exchanged):
        return recomputed, [*own, stalls]
    early = behind * exchanged_bytes(recomputed) / np.maximum(exchanged, 1)
    return beside_exchanges(recomputed, early), [*beside_exchanges(own, behind - early), stalls]
