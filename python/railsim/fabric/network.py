"""A graph of links, in the form that the bounds and the planners of schedules search."""

from typing import NamedTuple

from railsim._base.columns import Floats, Ints


class Network(NamedTuple):
    """Arcs between nodes, of which the GPUs come first. Several arcs may stand for one link."""

    n_gpus: int
    n_nodes: int
    src: Ints
    dst: Ints
    link: Ints
    bandwidth: Floats
    """By link, as is `latency`."""
    latency: Floats

    def reversed(self) -> "Network":
        return self._replace(src=self.dst, dst=self.src)
