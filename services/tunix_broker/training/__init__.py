"""The broker's side of training: which trainer is the run's, and the micro-batches that it is sent."""
