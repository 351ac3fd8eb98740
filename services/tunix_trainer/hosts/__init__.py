"""A trainer of several processes, one on each host of a TPU slice.

Every host must run the same programs in the same order. So host 0 alone talks to the broker and the
samplers. Just before each operation on its devices, it sends the others an order to do the same.
No host goes on without the others: when one is lost all exit, and start again from a checkpoint.
"""
