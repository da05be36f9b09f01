"""The block protocol and what runs it: parameter sharding, scans, recomputation, backward pass, pipelines."""
