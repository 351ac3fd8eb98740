"""Turns an agent's messages into token ids, and keeps the exact ids that the model sampled."""
