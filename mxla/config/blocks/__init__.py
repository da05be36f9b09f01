"""A spec for each kind of block: its parameter shapes, FLOPs, saved activations and sharded sizes, without Flax."""
