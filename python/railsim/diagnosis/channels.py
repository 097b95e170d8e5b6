"""Predicts how much of NVLink's bandwidth a send inside a domain can use.

NCCL splits a send among channels, and each channel is one block of threads (see `addP2pToPlan` and
`scheduleP2pTasksToPlan` in NCCL's src/enqueue.cc). A pair of ranks starts with its share of the
GPU's channels, and gets twice as many only when each channel would carry over 16 MiB. So among
eight GPUs, every size up to 64 MiB has four channels, and 128 MiB and 256 MiB take no longer than
64 MiB does.
"""

import numpy as np

from railsim._base.columns import Floats, floats
from railsim.calibration.measurements import MeasuredRun
from railsim.fabric import Cluster
from railsim.hardware.hosts import pcie_rate

SEND_CHANNELS = 32
"""The number of channels that a GPU on NVSwitch has for sends."""
MAX_BYTES_PER_CHANNEL = 16 * 2**20
"""NCCL adds channels once each would carry more than this, which is 32 chunks of 512 KiB."""
# NCCL opens two channels for each of an H100's 18 NVLinks, and expects one channel to fill a link.
_CHANNELS_THAT_FILL_THE_LINKS = 18


def channels_used(ranks: int, sizes: Floats) -> Floats:
    """Returns how many channels carry each size between a pair, in a run of so many ranks.

    Example:
        >>> channels_used(8, floats([1, 64, 128, 1024]) * 2**20).tolist()
        [4.0, 4.0, 8.0, 32.0]
    """
    ranks_rounded_up = 1 << (ranks - 1).bit_length()
    at_first = max(SEND_CHANNELS // ranks_rounded_up, 1)
    needed = 2 ** np.ceil(np.log2(np.maximum(sizes / MAX_BYTES_PER_CHANNEL, 1)))
    return floats(np.clip(needed, at_first, SEND_CHANNELS))


def channel_times(cluster: Cluster, run: MeasuredRun, sizes: Floats) -> Floats:
    """Returns the time that the channels need for each size, or 0 if channels set no limit."""
    if not _is_limited_by_channels(cluster, run):
        return np.zeros_like(sizes)
    domain = cluster.domain
    gpu_rate = domain.hb_bandwidth * domain.library.efficiency_inside
    channel_rate = gpu_rate / _CHANNELS_THAT_FILL_THE_LINKS
    return floats(sizes / (channels_used(run.ranks, sizes) * channel_rate))


def _is_limited_by_channels(cluster: Cluster, run: MeasuredRun) -> bool:
    domain = cluster.domain
    has_nvswitch = not domain.meshed and domain.hb_bandwidth > 2 * pcie_rate(domain.gpu)
    is_send_in_one_domain = run.op == "send_recv" and run.count_domains(domain) == 1
    return is_send_in_one_domain and has_nvswitch and cluster.has_overheads
