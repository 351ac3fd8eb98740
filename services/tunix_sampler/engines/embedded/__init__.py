"""The embedded JAX engine: continuous batching over a KV cache that is one prefix tree."""
