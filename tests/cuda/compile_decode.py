"""Compiles the embedded sampler's step for GPUs that are not there, and prints its memory as JSON.

JAX_PLATFORMS=cpu python -m tests.cuda.compile_decode RUN.yaml CARD COUNT
"""

import json
import os
import re
import sys
from pathlib import Path

import jax

from tests.cuda.compile_step import CARDS, absent_cards
from tests.support.kernels import lowering_for_absent_devices
from tunix_common.config import load_run_file
from tunix_common.models.config import read_model_config
from tunix_common.models.placement import device_bytes, sampler_placement
from tunix_sampler.engines.embedded.attention.choice import attention_for
from tunix_sampler.engines.embedded.programs import DecodePrograms
from tunix_sampler.engines.embedded.runner import WholeStepRunner, make_attention


def trip_counts(text):
    """How often each loop of a compiled program goes round, or None where XLA does not know."""
    loops = [line for line in text.splitlines() if " while(" in line]
    counts = [re.search(r'"known_trip_count":{"n":"(\d+)"', line) for line in loops]
    return [count and int(count[1]) for count in counts]


def main(run_file, card, count):
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"  # Tuning runs kernels.
    jax.config.update("jax_enable_compilation_cache", False)
    config = load_run_file(Path(run_file))
    model = read_model_config(Path(config.model))
    devices = absent_cards(*CARDS[card], int(count))
    placement = sampler_placement(config, model, devices, CARDS[card][0])
    attention = make_attention(config, model, attention_for(placement))
    programs, batcher = DecodePrograms(placement, attention), WholeStepRunner.batcher(attention)
    figures = {"attention": type(attention).__name__, "layer_cache": device_bytes(programs.cache)}
    for name, size in [("decode", config.sampler.max_sequences), ("prefill", batcher.sizes[-1])]:
        with lowering_for_absent_devices():
            step = programs.lower_step(batcher.blank(size)).compile()
        figures[name] = {
            "loops": trip_counts(step.as_text()),
            "working": step.memory_analysis().temp_size_in_bytes,
        }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
