"""The CPU seconds that `rs.explain` takes on the logs of every pair of 36 hosts."""

import tempfile
import time
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import railsim as rs

HOSTS = 36
HOSTS_PER_GROUP = 12
CHANNEL = "node:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/0/GDRDMA"


class NcclTestsProgram(NamedTuple):
    """A program of nccl-tests, as it runs on 16 ranks."""

    redop: str
    busbw_over_algbw: float
    shards: int
    healthy_gb_per_s: float


PROGRAMS = {
    "all_reduce_perf": NcclTestsProgram("sum", 30 / 16, shards=1, healthy_gb_per_s=470),
    "alltoall_perf": NcclTestsProgram("none", 15 / 16, shards=16, healthy_gb_per_s=85),
}


def log_lines(hosts: list[str], share: float, info_lines: int) -> Iterator[str]:
    """Writes the log of two hosts that reach this share of the healthy bandwidth."""
    for name, program in PROGRAMS.items():
        yield f"# Collective test starting: {name}"
        for rank in range(16):
            yield f"# Rank {rank} Group 0 Pid 7 on {hosts[rank // 8]} device 0 [0x1b] NVIDIA H100"
        yield from [CHANNEL] * (info_lines // len(PROGRAMS))
        busbw = program.healthy_gb_per_s * share
        algbw = busbw / program.busbw_over_algbw
        for size in (2**power for power in range(25, 35)):
            # A row has these figures twice, out of place and in place.
            figures = f"{size / algbw / 1e3:.1f} {algbw:.2f} {busbw:.2f} 0"
            count = size // 4 // program.shards
            yield f"{size} {count} float {program.redop} -1 {figures} {figures}"


def write_logs(folder: Path, info_lines: int) -> None:
    """Writes a log for each pair. Pairs across groups are slow, so causes are looked for too."""
    for pair in combinations(range(HOSTS), 2):
        groups = {number // HOSTS_PER_GROUP for number in pair}
        share = 1 if len(groups) == 1 else 0.3
        hosts = [f"node{number}" for number in pair]
        text = "\n".join(log_lines(hosts, share, info_lines))
        (folder / f"{'_'.join(hosts)}.log").write_text(text)


if __name__ == "__main__":
    for info_lines in (0, 1000):
        with tempfile.TemporaryDirectory() as folder:
            write_logs(Path(folder), info_lines)
            start = time.process_time()
            headline = rs.explain(folder).headline
            print(
                f"{info_lines} lines of NCCL INFO: {time.process_time() - start:.1f} s. {headline}"
            )
