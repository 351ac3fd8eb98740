"""A trainer of several processes, one on each host of a TPU slice.

Every host must run the same programs in the same order. So host 0 alone talks to the broker, and it
tells the others of each thing that it does with its devices, just before it does it. Each host serves
its own part of the weights. No host goes on without the others: when one is lost all exit, and start
again from a checkpoint.
"""
