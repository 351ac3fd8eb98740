"""Computes the lines of metrics.jsonl and evals.jsonl from the stored episodes."""
