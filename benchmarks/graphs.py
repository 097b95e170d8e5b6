"""How near `auto` comes to the lower bound, and to synthesis, on networks other than a Clos.

python benchmarks/graphs.py
"""

import time

import railsim as rs
from railsim._base.choices import OperationName
from railsim.papers.synthesis_graphs import random_graph

_MAX_GPUS_TO_SYNTHESIZE = 256
_OPS: tuple[OperationName, ...] = ("all_reduce", "all_gather")


def report(cluster: rs.Cluster, op: OperationName) -> str:
    began = time.process_time()
    auto = rs.collective(cluster, op, "1GB")
    text = f"{auto.time / auto.lower_bound:.2f} of the bound in {time.process_time() - began:.1f} s"
    if cluster.n_gpus > _MAX_GPUS_TO_SYNTHESIZE:
        return text
    return f"{text}, {auto.time / rs.synthesize(cluster, op, '1GB').time:.2f} of synthesis"


if __name__ == "__main__":
    shapes = (16, 256, (4, 8), (16, 16), (16, 16, 16))
    clusters = [rs.torus(shape, bandwidth="50GB/s") for shape in shapes]
    clusters += [rs.dragonfly(4, 4, 4), rs.dragonfly(8, 4, 8, global_links=2)]
    for cluster in (*clusters, random_graph(32, 40, seed=3)):
        for op in _OPS:
            print(f"{cluster.name}, {cluster.n_gpus} GPUs, {op}")
            print(f"  ideal: {report(cluster.ideal(), op)}")
            print(f"  as given: {report(cluster, op)}", flush=True)
