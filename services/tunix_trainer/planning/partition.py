"""Makes the program that each device of a TPU slice would be given, without libtpu.

CPU devices stand in for the chips. The train step is lowered for the TPU, with its kernels and in
its precision, and XLA's partitioner, which all backends share, splits it over the mesh.
"""

import inspect
import tempfile
from pathlib import Path
from typing import Any

import jax
from jax.experimental.pallas import tpu as pltpu

from tunix_common.config import RunConfig
from tunix_common.models.config import ModelConfig
from tunix_common.models.placement import Placement, trainer_placement
from tunix_common.models.slices import Slice
from tunix_common.protos.broker_pb2 import Bucket
from tunix_trainer.learning.programs import TrainPrograms


def stand_in_placement(config: RunConfig, model: ModelConfig, tpu: Slice) -> Placement:
    """Call this before anything else uses JAX. It keeps the process off any real TPU."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", tpu.devices)
    # A program that is found in the cache is not partitioned again.
    jax.config.update("jax_enable_compilation_cache", False)
    # Pallas asks which chip it is lowering for. It looks unknown kinds of device up in this table.
    chips: Any = inspect.getmodule(pltpu.TpuInfo)
    version = pltpu.ChipVersion(tpu.chip.name.removeprefix("tpu"))
    chips.registry["cpu"] = lambda: pltpu.get_tpu_info_for_chip(version, 1)
    return trainer_placement(config, model, jax.devices(), stands_in_for=tpu.chip)


def partitioned_hlo(programs: TrainPrograms, bucket: Bucket) -> str:
    """The program for one micro-batch. `programs` must have a stand-in placement."""
    lowered = programs.accumulate(bucket)
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {
            "xla_dump_to": folder,
            "xla_dump_hlo_pass_re": "spmd-partitioning",
            "xla_backend_optimization_level": 0,
        }
        failure = None
        try:
            lowered.compile(options)
        except jax.errors.JaxRuntimeError as error:
            # The CPU backend is bound to refuse a TPU's kernels, but only after the partitioner.
            failure = error
        stage = "after_spmd-partitioning" if jax.device_count() > 1 else "before_optimizations"
        if dumps := sorted(Path(folder).glob(f"*{stage}*.txt")):
            return dumps[-1].read_text(encoding="utf-8")
    raise RuntimeError("XLA did not write the partitioned program.") from failure
