"""Megatron's checkpoints, with the arguments that they store."""
