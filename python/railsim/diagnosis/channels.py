"""How much of NVLink a send inside a domain can use.

NCCL splits a send among channels, and each channel is one block of threads (`addP2pToPlan` and
`scheduleP2pTasksToPlan` in its src/enqueue.cc). A pair starts with its share of the GPU's channels,
and gets twice as many only when each would carry over 16 MiB. So among eight GPUs, every size up to
64 MiB has four channels, and 128 and 256 MiB take no longer than 64 MiB does.
"""

import numpy as np

from railsim._base.columns import Floats, floats
from railsim.calibration.measurements import MeasuredRun
from railsim.fabric import Cluster
from railsim.hardware.hosts import pcie_rate

# A GPU on NVSwitch has 32 channels for sends. A part is at most 32 chunks of 512 KiB.
CHANNELS, LARGEST_PART = 32, 16 * 2**20
# NCCL opens two channels for each of an H100's 18 NVLinks, and counts on one to fill a link.
_CHANNELS_THAT_FILL_THE_LINKS = 18


def is_split_among_channels(cluster: Cluster, run: MeasuredRun) -> bool:
    domain = cluster.domain
    has_nvswitch = not domain.meshed and domain.hb_bandwidth > 2 * pcie_rate(domain.gpu)
    is_inside = run.op == "send_recv" and run.count_domains(domain) == 1
    return is_inside and has_nvswitch and cluster.has_overheads


def channels_of(ranks: int, sizes: Floats) -> Floats:
    """How many channels carry each size between a pair of so many ranks."""
    fewest = max(CHANNELS >> (ranks - 1).bit_length(), 1)
    needed = 2 ** np.ceil(np.log2(np.maximum(sizes / LARGEST_PART, 1)))
    return floats(np.clip(needed, fewest, CHANNELS))


def least_times(cluster: Cluster, run: MeasuredRun, sizes: Floats) -> Floats:
    """The time for which each size keeps its channels busy, or 0 where channels set no limit."""
    if not is_split_among_channels(cluster, run):
        return np.zeros_like(sizes)
    domain = cluster.domain
    rate = domain.hb_bandwidth * domain.library.efficiency_inside / _CHANNELS_THAT_FILL_THE_LINKS
    return floats(sizes / (channels_of(run.ranks, sizes) * rate))
