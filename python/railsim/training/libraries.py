"""Which of a training stack's optional kernels can run on a cluster's GPUs."""

from railsim.fabric import Cluster
from railsim.llm.kernels import kernels_of


def has_cuda(cluster: Cluster) -> bool:
    """Whether DeepEP, HybridEP and CUDA graphs are available.

    They need NVIDIA's GPUs. An ideal cluster models no software, so it does not have them.
    """
    vendors = {partition.domain.gpu.vendor for partition in cluster.partitions}
    return cluster.has_overheads and vendors == {"nvidia"}


def has_fused_experts(cluster: Cluster) -> bool:
    """Whether all GPUs have the block-scaled products that came with Blackwell's FP4 units."""
    gpus = (partition.domain.gpu for partition in cluster.partitions)
    return has_cuda(cluster) and all(kernels_of(gpu, "megatron").has_fp4 for gpu in gpus)
