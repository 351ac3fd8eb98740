"""What rollout workers and the trainer may say to the broker, and what it answers."""
