"""Reads and writes Megatron-LM's flags. Names and defaults follow NVIDIA/Megatron-LM at d98e8a6."""
