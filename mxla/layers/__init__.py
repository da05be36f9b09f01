"""The mathematics of each kind of block, built from its spec, and LoRA and FP8 as transforms of any architecture.

An array's name ends in its dimensions: B batch, S sequence, T tokens, D hidden size, H heads, G KV heads or groups,
K key channels, V value channels, F features, E experts and W vocabulary. `docs/architecture.md` has the whole list.
"""
