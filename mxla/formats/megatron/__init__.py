"""Imports and exports Megatron's checkpoints, and parses the command-line arguments that they store."""
