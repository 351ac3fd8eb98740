"""An episode's two gRPC streams: one to an environment, and one to a sampler."""
