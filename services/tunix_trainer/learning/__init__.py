"""From a micro-batch to new weights: the forward pass, the gradient sum and the optimizer."""
