"""What users subclass, and what two or more services share.

The public API is the names that `agents`, `environments` and `tools` export, and those of
`algorithms` and `workloads` that the docs describe. Everything else here is internal, and can change
in any release.
"""
