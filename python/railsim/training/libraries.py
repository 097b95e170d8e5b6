"""Which of a training stack's optional kernels run on a cluster's GPUs."""

from railsim.fabric import Cluster
from railsim.llm.kernels import kernels_of


def has_cuda(cluster: Cluster) -> bool:
    """DeepEP, HybridEP and CUDA graphs are for NVIDIA's GPUs. An ideal cluster has no library."""
    vendors = {part.domain.gpu.vendor for part in cluster.partitions}
    return cluster.has_overheads and vendors == {"nvidia"}


def has_fused_experts(cluster: Cluster) -> bool:
    """Those kernels need Blackwell's block-scaled products, which came with FP4."""
    kernels = (kernels_of(part.domain.gpu, "megatron") for part in cluster.partitions)
    return has_cuda(cluster) and all(one.fp4_over_fp8 > 1 for one in kernels)
