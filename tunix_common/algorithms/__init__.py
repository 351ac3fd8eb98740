"""The mathematics of training.

An algorithm is one object in one file: `base` has the interface, and `grpo` and `ppo` implement it.

`advantages`, `filters`, `aggregations`, `losses` and `schedules` hold the small functions that keys of
the run file choose among, and that a user's own may call. Only those five modules are public, and
`docs/algorithms.md` gives each function's formula.
"""
