"""The block protocol and what runs it: parameter sharding, scans, recomputation, the backward pass and pipelines.

A *block* is one step of a model, such as the embedding, attention or an MLP. A *scan* is a compiled loop over equal
layers. This package does the work of Megatron's `TransformerBlock`, its data-parallel wrappers and its pipeline
schedules.

A good order to read it in:

- `blocks` is what a model must provide.
- `param_specs` says how one array is sharded, and `stacked_modules` separates Flax modules from their arrays.
- `sharded_model` holds a model's arrays on a mesh, and runs blocks under activation checkpointing.
- `scanned_model` is the forward pass without a pipeline, and `gradients` its backward pass.
- `pipeline` is both passes with pipeline parallelism.
"""
