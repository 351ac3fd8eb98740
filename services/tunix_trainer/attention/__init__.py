"""Attention over rows that are prefix trees: a Pallas kernel for TPUs, and plain JAX elsewhere."""
