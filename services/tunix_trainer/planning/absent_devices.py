"""Compile-only devices for a TPU slice that this machine does not have."""

import importlib.util
import os
from typing import Any

import jax
from jax.experimental import topologies

from tunix_common.errors import InputError
from tunix_common.models.slices import Slice

# Without these, libtpu asks the cloud's metadata server which machine it is on.
_OFFLINE_VARIABLES = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v6e-1",
    "TPU_NAME": "local",
    "TPU_WORKER_ID": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
}


def has_tpu_compiler() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def absent_devices(tpu: Slice) -> list[Any]:
    """Call this before JAX can open a real TPU. It keeps the process off any."""
    if not has_tpu_compiler():
        raise InputError(
            "The TPU compiler is not installed. It runs on x86 Linux: "
            "pip install 'tunix-platform[tpu]'."
        )
    os.environ.update(_OFFLINE_VARIABLES)
    jax.config.update("jax_platforms", "cpu")
    # Without its devices, a cached program cannot be loaded.
    jax.config.update("jax_enable_compilation_cache", False)
    hosts = {"chips_per_host_bounds": [1, 1, 1]} if tpu.chips == 1 else {}
    try:
        return topologies.get_topology_desc(
            f"{tpu.chip.name}:{tpu.topology}", "tpu", **hosts
        ).devices
    except jax.errors.JaxRuntimeError as error:
        raise InputError(
            f"The TPU compiler did not start for {tpu.name}: {error}\n"
            "Only one process on a machine can use it at a time."
        ) from error
