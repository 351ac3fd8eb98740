"""Settings under which the real vLLM and SGLang-Jax run on a CPU."""

import os
import socket
from pathlib import Path

import pytest

_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v6e-1",
    "TPU_NAME": "local",
    "TPU_WORKER_ID": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SKIP_JAX_PRECOMPILE": "1",
    "HF_HUB_OFFLINE": "1",
}


def engine_keys(engine, cache_megabytes=32):
    """The `sampler` keys for an engine. Skips the test if it is not installed."""
    if engine == "jax":
        return {}
    variable = f"PYTHON_WITH_{engine.upper()}"
    if not (python := os.environ.get(variable)):
        pytest.skip(f"{variable} is not set to a Python with {engine}: see `make test-{engine}`")
    if not _is_offline():
        pytest.skip(f"{engine} calls out to the network: run this by `make test-{engine}`")
    on_cpu = {
        "worker_extension_cls": "tests.support.vllm_on_cpu.Extension",
        "gpu_memory_utilization": cache_megabytes / 1024,
        "max_num_batched_tokens": 256,
    }
    return {"engine": engine, "python": python, "options": on_cpu if engine == "vllm" else {}}


def engine_environment():
    here = Path(__file__).parent
    path = [str(here.parents[1]), str(here / "vllm_plugin")]
    path += filter(None, [os.environ.get("PYTHONPATH")])
    return os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(path)}


def _is_offline():
    import psutil

    addresses = [found for own in psutil.net_if_addrs().values() for found in own]
    internet = (socket.AF_INET, socket.AF_INET6)
    return all(one.address in ("127.0.0.1", "::1") for one in addresses if one.family in internet)
