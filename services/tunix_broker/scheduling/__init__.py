"""Decides which groups are played, by which rollout worker, and when a run must give up."""
