"""The sampler: a gRPC service over an inference engine, whose weights change while it serves.

Internal: nothing in this package is public API.
"""
