"""Token files in Megatron's `.bin` and `.idx` format: writing, merging, caching and reading them."""
