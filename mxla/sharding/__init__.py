"""The device mesh, and the collectives of tensor, context and expert parallelism.

All collectives here are called inside a `shard_map`, on one device's shards, and do nothing on a single device. JAX
derives their backward passes: that of an all-gather is a reduce-scatter, and the reverse.
"""
