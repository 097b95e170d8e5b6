"""How long the host takes to launch a layer's kernels, and how long the GPU waits for it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from railsim.llm.kernels import smooth_max
from railsim.llm.operators import Operators, PassTimes
from railsim.llm.pipeline import FORWARD
from railsim.llm.plan_table import Amount
from railsim.llm.segments import (
    LayerPass,
    Segment,
    all_to_all_bytes,
    compute_seconds,
    spread_over_all_to_alls,
)

# For each forward kernel, the backward pass launches one kernel for the inputs' gradients and
# another for the weights' gradients.
_BACKWARD_LAUNCHES = 2


@dataclass(frozen=True, eq=False)
class HostTimes:
    """The seconds that the host spends on one layer, for each plan."""

    operators: Operators

    def launching(self, parts: Iterable[PassTimes]) -> Amount:
        """Returns the time to launch the forward kernels. A CUDA graph replays them for free."""
        if self.operators.plans.common.cuda_graphs != "none":
            return 0.0
        return sum(part.launches for part in parts) * self.operators.kernels.software.host_launch

    def dispatching(self) -> Amount:
        """Returns the time to route a forward pass's tokens, and to schedule any overlap of ep."""
        plans = self.operators.plans
        software = self.operators.kernels.software
        if plans.common.cuda_graphs == "full":
            return 0.0
        seconds = self.operators.dispatcher.host_pass
        if plans.common.cuda_graphs == "partial":
            seconds = seconds * software.ungraphed_share
        if plans.common.drops_tokens:
            seconds = seconds * software.padded_share
        overlaps_ep = (plans.ep > 1) & ("ep" in plans.common.overlap)
        return seconds + software.host_overlap * overlaps_ep

    def layer(self, attention: Amount, mlp: Amount, direction: int) -> Amount:
        """Returns the time for a whole pass, given the forward seconds of the two sublayers.

        A backward pass also launches the kernels of everything that it recomputes.
        """
        if direction != FORWARD:
            attention = attention * (_BACKWARD_LAUNCHES + self.operators.plans.recomputes_layers)
            mlp = mlp * (_BACKWARD_LAUNCHES + self.operators.plans.recomputes_mlp)
        return self.operators.on_host(attention + mlp)


def with_host_waits(layer: LayerPass, host_seconds: Amount) -> LayerPass:
    """Adds to a layer's pass the time in which the GPU waits for the host.

    Even a host that is faster than the GPU is sometimes late, and those stalls hide no traffic.
    A host that is slower than the GPU falls behind, and tokens move while the GPU waits for it to
    catch up. An all-to-all then delays the layer only if it lasts longer than that wait.
    """
    computing = compute_seconds(layer.segments)
    exchanged = all_to_all_bytes(layer.segments)
    total = smooth_max(computing, host_seconds)
    with_stalls_only = smooth_max(computing, np.minimum(host_seconds, computing))
    catching_up = (total - with_stalls_only) * (exchanged > 0)
    stalls = Segment(total - computing - catching_up)
    if not np.any(exchanged):
        return LayerPass(layer.recomputed, [*layer.main, stalls])
    while_recomputing = catching_up * all_to_all_bytes(layer.recomputed) / np.maximum(exchanged, 1)
    return LayerPass(
        recomputed=spread_over_all_to_alls(layer.recomputed, while_recomputing),
        main=[*spread_over_all_to_alls(layer.main, catching_up - while_recomputing), stalls],
    )
