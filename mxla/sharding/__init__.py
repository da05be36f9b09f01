"""The device mesh, and the collectives of tensor, context and expert parallelism."""
