"""The parts of the workload that a cluster is bought for: training, serving and tenants' jobs."""
