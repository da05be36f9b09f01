"""Decoder-only language models: GPT, Llama, mixtures of experts, Mamba and their hybrids."""
