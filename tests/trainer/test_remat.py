"""What a micro-batch keeps for its backward pass, by the memory that is free."""

from types import SimpleNamespace

import jax
import pytest

from tests.support.runs import make_config
from tests.support.sizes import write_config
from tunix_common.models.config import read_model_config
from tunix_common.models.decoder import Activation
from tunix_common.models.placement import trainer_placement
from tunix_common.models.slices import find_slice
from tunix_trainer.learning.programs import TrainPrograms
from tunix_trainer.learning.remat import Fitted

LAYERS = ("attention", "block_output", "qkv", "gate", "up")


def policy(folder, tpu, **train):
    """For Qwen3-1.7B on one chip, where all its state takes 32 GiB, and with LoRA 3.3."""
    model = write_config(folder / "model", "Qwen3-1.7B")
    config, shape = make_config(folder, model, train=train), read_model_config(model)
    placement = trainer_placement(config, shape, jax.devices()[:1], tpu and find_slice(tpu).chip)
    return TrainPrograms(config, shape, placement).remat


@pytest.mark.parametrize(
    ("tpu", "train", "length", "expected"),
    [
        ("v5e-1", {"lora": {}}, 2048, LAYERS),
        # Beside 4.4 GiB of inputs and working memory, attention's 1.75 fit twice, and no more.
        ("v5e-1", {"lora": {}}, 16_384, LAYERS[:2]),
        ("v6e-1", {"lora": {}}, 16_384, LAYERS),
        ("v6e-1", {}, 2048, ()),
        ("v6e-1", {"lora": {}, "remat": True}, 2048, ()),
        ("v6e-1", {"remat": False}, 16_384, tuple(Activation)),
        (None, {}, 16_384, tuple(Activation)),
        (None, {"remat": True}, 128, ()),
    ],
)
def test_what_is_kept(tmp_path, tpu, train, length, expected):
    assert policy(tmp_path, tpu, **train).choose(length) == expected


def lower(kept):
    """Stands in for a compiler for which each activation takes 10 bytes, on a chip of 35."""

    def compile():
        if 10 * len(kept) > 35:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in hbm.")
        memory = SimpleNamespace(temp_size_in_bytes=10 * len(kept))
        return SimpleNamespace(kept=kept, memory_analysis=lambda: memory)

    return SimpleNamespace(compile=compile)


@pytest.mark.parametrize(("free", "count"), [(35, 3), (25, 2), (-5, 0)])
def test_a_program_that_the_compiler_finds_too_large_keeps_less(free, count):
    assert Fitted(lower, LAYERS, free).compile().kept == LAYERS[:count]


def test_a_choice_of_the_run_file_is_not_overruled():
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        Fitted(lower, LAYERS, None).compile()
