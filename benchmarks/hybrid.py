"""Linear attention in tree rows against plain packing, and a mixture's FLOPs against a dense model's.

The hybrid is a Qwen3.5 of 24 layers, 18 of them linear, with random weights. It has the width and the
vocabulary of the quickstart's model, and about as many weights. It trains the quickstart's episodes as
in `compute`. Replies share little, so a model whose head is a larger part of it gains less. This part
takes ten minutes.

FLOPs are counted as `tunixctl plan` counts them, in this machine's program for one micro-batch: every
matrix product, times the turns of the loops around it. That includes the rows by which the experts'
tiles run over. A loop whose length depends on the data, as attention's does, counts once in both
models, which raises the ratio. The dense model's MLP is as wide as a token's experts together.
"""

import dataclasses
import tempfile
from pathlib import Path

from benchmarks.compute import RUN_FILE, as_a_service, compare_layouts
from benchmarks.report import print_table
from tests.support.runs import make_config, tunixctl
from tests.support.sizes import write_config
from tests.support.tiny import write_model
from tunix_common.config import RunConfig, load_run_file
from tunix_common.models.config import ModelConfig, read_model_config
from tunix_common.models.hub import model_folder
from tunix_common.models.parameters import active_weights

HYBRID = {
    "model_type": "qwen3_5_text",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "tie_word_embeddings": True,
}
MIXTURES, ROW = ("Qwen3-30B-A3B", "Qwen3.5-35B-A3B"), 4096


def time_layouts(config: RunConfig) -> None:
    vocabulary = read_model_config(model_folder(config.model)).vocabulary
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder), scale=0.02, vocab_size=vocabulary, **HYBRID)
        compare_layouts(config, model)


def dense_twin(mixture: ModelConfig) -> ModelConfig:
    experts = mixture.experts
    width = experts.per_token * experts.width + experts.shared_width
    return dataclasses.replace(mixture, experts=None, mlp_width=width)


def counted_flops(config: RunConfig, model: ModelConfig) -> float:
    """Of a micro-batch of one row."""
    import jax

    from tunix_common.models.placement import trainer_placement
    from tunix_trainer.learning.programs import TrainPrograms
    from tunix_trainer.planning.cost import cost_of
    from tunix_trainer.planning.partition import partitioned_hlo
    from tunix_trainer.planning.speeds import SPEEDS

    # XLA writes out no program that it finds in the cache.
    jax.config.update("jax_enable_compilation_cache", False)
    programs = TrainPrograms(config, model, trainer_placement(config, model, jax.devices()[:1]))
    return cost_of(partitioned_hlo(programs, programs.buckets[-1]), SPEEDS["v6e"]).product_flops


def count_mixture(name: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        model = write_config(Path(folder, "model"), name)
        config = make_config(Path(folder), model, rollout={"max_episode_tokens": ROW})
        mixture = read_model_config(model)
    pair = mixture, dense_twin(mixture)
    routed, dense = (counted_flops(config, one) for one in pair)
    weights = (f"{active_weights(one) / 1e9:.2f}" for one in pair)
    return [name, *weights, f"{routed / 1e12:.1f}", f"{dense / 1e12:.1f}", f"{routed / dense:.2f}"]


def main() -> None:
    header = [f"A row of {ROW:,} tokens", "Active weights, billions", "The dense model's"]
    print_table([*header, "TFLOP", "The dense model's", "Ratio"], map(count_mixture, MIXTURES))
    tunixctl("train", RUN_FILE)
    as_a_service(time_layouts, load_run_file(RUN_FILE, ["train.learning_rate=0"]))
