"""Readers of a user's own training job: Hugging Face configs, and Megatron's scripts and logs."""
