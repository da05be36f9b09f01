"""Text generation with continuous batching over a paged KV cache, its HTTP server, and post-training quantization."""
