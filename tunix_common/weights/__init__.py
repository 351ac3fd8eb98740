"""How weights travel between the trainer and the samplers."""
