"""Estimates the memory and time of a training step, and finds the best parallel layout, without needing the GPUs.

This is `mxla plan`. A layout is a choice of the data-, tensor-, pipeline-, context- and expert-parallel sizes.

A good order to read it in:

- `shapes` lists a model's blocks (attention, MLP and so on), and `per_device` says what one layout gives each GPU.
- `memory` and `speed` estimate one layout, and `search` ranks all layouts.
- `planner` is `mxla.plan`, `plans` prints its result, and `auto_layout` uses the search in `mxla train`.
- `aot_compile` compiles the real step for GPUs that are not there, and `hlo` reads the compiled program.
- `launches` prices that program's kernels, `links` its collectives, and `exposure` the waits between the two.

Flax takes seconds to import, so `mxla.plan` imports it only to compile.
"""
