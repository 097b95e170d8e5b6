"""The CPU seconds to read an operator's fabric of 16,384 GPUs, and to time its findings."""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import railsim as rs
from railsim._base.choices import OperationName

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from fabric_dumps import Dump

GPUS = 16_384
FAULTS_OF_A_KIND = 8
OPS: tuple[OperationName, ...] = ("all_to_all", "all_reduce")
T = TypeVar("T")


def timed(label: str, work: Callable[[], T]) -> T:
    start = time.process_time()
    result = work()
    print(f"{label}: {time.process_time() - start:.1f} s")
    return result


def miswire(dump: Dump) -> None:
    for count in range(FAULTS_OF_A_KIND):
        host = 250 * count
        dump.cable(f"node{host + 1:03} mlx5_3").rate = "4xHDR"
        dump.unplug(f"node{host + 40:03} mlx5_{count}")
        dump.swap(f"node{host + 80:03} mlx5_0", f"node{host + 80:03} mlx5_1")
        dump.unplug(f"leaf{61 * count}")


def topology_conf() -> str:
    leaves = [f"SwitchName=leaf{n} Nodes=node[{32 * n}-{32 * n + 31}]" for n in range(GPUS // 256)]
    return "\n".join([*leaves, f"SwitchName=spine Switches=leaf[0-{len(leaves) - 1}]"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        dump = Dump.of(rs.rail_optimized("dgx-h100", gpus=GPUS))
        (folder / "topology.conf").write_text(topology_conf())
        timed("topology.conf", lambda: rs.read_cluster(folder / "topology.conf"))
        miswire(dump)
        path = dump.saved(folder, seed=0)
        megabytes = path.stat().st_size / 1e6
        cluster = timed(f"ibnetdiscover, {megabytes:.0f} MB", lambda: rs.read_cluster(path))
        saved = timed("to_toml", lambda: cluster.to_toml(folder / "fabric.toml"))
        timed("reading the TOML", lambda: rs.read_cluster(saved))
        for op in OPS:
            label = f"check_wiring of {cluster.findings.height} findings, {op}"
            timed(label, partial(rs.check_wiring, cluster, op))
