"""One decoder, for the trainer and the embedded sampler.

`config`, `rotary`, `parameters`, `tensors` and `mesh` import no JAX.
"""
