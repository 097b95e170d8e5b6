"""The network that would be bought for the border of a mixed cluster."""

from collections.abc import Sequence
from dataclasses import dataclass

from railsim.fabric.partition import Partition
from railsim.fabric.topologies.clos import Clos
from railsim.fabric.topologies.design import as_tuple
from railsim.hardware.technology import technology_of
from railsim.pricing.cabling import Medium
from railsim.pricing.prices import Prices


@dataclass(frozen=True)
class BorderNetwork:
    """A Clos that joins the partitions. Each partition reaches it from additional switch ports.

    The simulation treats it as one switch. It is not on the floor plan, so its cables have no
    length.
    """

    clos: Clos
    """The Clos, whose endpoints are the partitions' cables in the order of the partitions."""
    speed: float
    family: str
    medium: Medium
    is_co_packaged: bool
    """Whether its switches have co-packaged optics. The partitions' ports never do."""

    @staticmethod
    def of(partitions: Sequence[Partition], prices: Prices) -> "BorderNetwork":
        designs = [partition.design for partition in partitions if partition.design]
        radix = max(as_tuple(design.radix)[-1] for design in designs)
        speed = max(partition.domain.nic_bandwidth for partition in partitions)
        family = technology_of(designs[0].technology).switches
        medium = Medium.COPPER if "border" in prices.copper else Medium.MULTI_MODE
        if is_co_packaged := prices.is_co_packaged(radix, speed, family):
            medium = Medium.SINGLE_MODE
        clos = Clos(sum(partition.border_cables for partition in partitions), (radix,))
        return BorderNetwork(clos, speed, family, medium, is_co_packaged)
