"""Serves each new version of the weights to the samplers."""
