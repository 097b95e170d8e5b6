"""Reads and writes Megatron-LM's flags. Names and defaults are NVIDIA/Megatron-LM's at d98e8a6."""
