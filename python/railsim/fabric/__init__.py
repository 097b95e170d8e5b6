"""Clusters. However one is made, it is a table of nodes and a table of directed links."""

from railsim.fabric.cluster import Cluster, check_cluster
from railsim.fabric.graph import Fabric, Zone
from railsim.fabric.mixing import mixed
from railsim.fabric.topologies.builders import fat_tree, rail_only, rail_optimized
from railsim.fabric.topologies.flat import dragonfly, torus, zcube
from railsim.fabric.topologies.tables import from_links

__all__ = [
    "Cluster",
    "Fabric",
    "Zone",
    "check_cluster",
    "dragonfly",
    "fat_tree",
    "from_links",
    "mixed",
    "rail_only",
    "rail_optimized",
    "torus",
    "zcube",
]
