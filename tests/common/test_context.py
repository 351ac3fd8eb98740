"""An episode must fit the model's context."""

import pytest

from tests.support.runs import make_config
from tunix_common.errors import InputError
from tunix_common.models.config import check_context, context_length
from tunix_sampler.engines.registry import check_installed

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192}
LINEAR = {"type": "linear", "factor": 8.0}


@pytest.mark.parametrize(
    ("stated", "keys", "context"),
    [
        (None, {}, None),
        (40_960, {"rope_scaling": None}, 40_960),
        (40_960, {"rope_scaling": YARN}, 131_072),
        (131_072, {"rope_parameters": YARN}, 131_072),
        (131_072, {"rope_scaling": LLAMA3}, 131_072),
        (4096, {"rope_scaling": LINEAR}, 32_768),
        (131_072, {"rope_scaling": LINEAR, "model_type": "gemma3_text"}, 131_072),
    ],
)
def test_stretching_counts_once(stated, keys, context):
    assert context_length({"max_position_embeddings": stated} | keys) == context


def test_longer_episodes_are_refused_before_a_run_starts(tiny_model, tmp_path):
    check_context(make_config(tmp_path, tiny_model, rollout={"max_episode_tokens": 4096}))
    with pytest.raises(InputError, match="4097 is more than the model's context of 4096"):
        check_installed(make_config(tmp_path, tiny_model, rollout={"max_episode_tokens": 4097}))
