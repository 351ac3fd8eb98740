"""`tunixctl play` and `replay`, which run a part of the pipeline in one process."""
