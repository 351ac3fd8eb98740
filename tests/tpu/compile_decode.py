"""Compiles the embedded sampler's programs for absent slices: compile_decode.py RUN.yaml SLICE...

Prints for each the shape of one device's share of a layer's keys, and the layer's working memory.
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np

from tunix_common.config import load_run_file
from tunix_common.config.lora import LoraConfig
from tunix_common.models.config import read_model_config
from tunix_common.models.placement import sampler_placement
from tunix_common.models.slices import find_slice
from tunix_common.models.tensors import tensor_shapes
from tunix_common.prefix_tree import build_tree
from tunix_sampler.engines.assembly import Assembler
from tunix_sampler.engines.embedded.attention import make_tiles
from tunix_sampler.engines.embedded.programs import DecodePrograms
from tunix_trainer.planning.absent_devices import absent_devices

TOKENS, CACHE_TOKENS = 64, 65_536


def compile_for(tpu, config):
    model = read_model_config(Path(config.model))
    placement = sampler_placement(config, model, absent_devices(find_slice(tpu)))
    programs = DecodePrograms(model, placement, CACHE_TOKENS)

    def like(array):
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=placement.replicated)

    ints, floats = like(np.zeros(TOKENS, np.int32)), like(np.zeros(TOKENS, np.float32))
    x = like(np.zeros((TOKENS, model.width), placement.dtype))
    tiles = jax.tree.map(
        like, make_tiles(build_tree([]), np.zeros(0, np.int32), TOKENS, CACHE_TOKENS)
    )
    uniforms = like(np.zeros((TOKENS, 2), np.float32))

    Assembler(programs.recipes().values(), tensor_shapes(model), placement.dtype, LoraConfig())
    programs.embed.lower(programs.ends, ints).compile()
    layer = programs.apply_layer.lower(
        programs.layer, x, programs.cache, like(np.True_), ints, ints, tiles
    ).compile()
    programs.pick.lower(x, ints).compile()
    programs.sample.lower(programs.ends, x, floats, ints, uniforms).compile()

    keys, memory = programs.cache[0], layer.memory_analysis()
    shard = keys.sharding.shard_shape(keys.shape)
    return {"keys": shard, "dtype": keys.dtype.name, "working": memory.temp_size_in_bytes}


print(json.dumps({tpu: compile_for(tpu, load_run_file(Path(sys.argv[1]))) for tpu in sys.argv[2:]}))
