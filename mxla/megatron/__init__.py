"""Turns a Megatron command line into a run."""
