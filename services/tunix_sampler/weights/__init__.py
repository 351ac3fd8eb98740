"""Keeps this sampler's engine at the trainer's newest weights."""
