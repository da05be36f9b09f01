"""RETRO's chunk embedder and nearest-neighbour index."""
