"""Pipeline parallelism as one program for all devices.

With P ranks, stage s is on rank s % P, as its chunk s // P. `split` gives each stage its layers, `stages` stores them,
`schedule` says what a rank does in each tick, and `run` follows that.
"""
