"""What `tunixctl plan` computes: whether a run fits a TPU slice, without having one."""
