"""The inference engines behind one interface, `base.Engine`: our own, vLLM and SGLang-Jax."""
