"""The teacher of `algorithm: distill`: a service of its own, which runs the trainer's forward pass."""
