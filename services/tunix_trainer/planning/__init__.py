"""What `tunixctl plan` computes about a run on a TPU slice, without having one.

`sizes`, `speeds`, `weights` and `host_memory` are arithmetic, and import no JAX.
"""
