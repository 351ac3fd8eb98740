"""The third-party engines, vLLM and SGLang-Jax. Each is imported only when it is chosen."""
