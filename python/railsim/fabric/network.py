"""A graph of links, in the form that the lower bounds and the schedule planners search."""

from typing import NamedTuple

from railsim._base.columns import Floats, Ints


class Network(NamedTuple):
    """A directed graph whose first nodes are the GPUs.

    `src`, `dst` and `link` have an entry for each arc. Several arcs may stand for the same link.
    """

    n_gpus: int
    n_nodes: int
    src: Ints
    dst: Ints
    link: Ints
    bandwidth: Floats
    """The bandwidth of each link. Like `latency`, it is indexed by link and not by arc."""
    latency: Floats

    def reversed(self) -> "Network":
        """Returns the same graph with every arc turned around."""
        return self._replace(src=self.dst, dst=self.src)
