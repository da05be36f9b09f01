"""The block protocol and what runs it: parameter sharding, scans, recomputation, the backward pass and pipelines.

A good order to read it in:

- `blocks` is what a model must provide.
- `param_specs` says how one array is sharded, and `stacked_modules` separates Flax modules from their arrays.
- `sharded_model` holds a model's arrays on a mesh, and runs blocks under activation checkpointing.
- `scanned_model` is the forward pass without a pipeline, and `gradients` its backward pass.
- `pipeline` is both passes with pipeline parallelism.
"""
