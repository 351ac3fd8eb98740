"""The engines that others make: vLLM and SGLang-Jax. Each is imported only when it is chosen."""
