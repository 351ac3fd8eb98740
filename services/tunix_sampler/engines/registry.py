"""Chooses the engine that the run file names, and says how to install one that is missing."""

import importlib.util
import subprocess
import sys

from tunix_common.config import RunConfig
from tunix_common.errors import InputError
from tunix_common.models.config import ModelConfig, check_context, read_model_config
from tunix_common.models.hub import model_folder, read_config
from tunix_common.models.rotary import rope_type
from tunix_sampler.engines.base import Engine
from tunix_sampler.engines.external.settings import precision, splits_by_expert

_PACKAGES = {"jax": "jax", "vllm": "tpu_inference", "sglang": "sgl_jax"}
_REQUIREMENTS = {
    "jax": "tunix-platform",
    "vllm": "'tunix-platform[vllm]'",
    "sglang": "tunix-platform './sglang-jax/python[tpu]'",
}
_NOTES = {
    "jax": "",
    "vllm": " It needs Python 3.12, and pins its own JAX.",
    "sglang": " There, sglang-jax is a checkout of github.com/sgl-project/sglang-jax: the release "
    "on PyPI is too old. It needs Python 3.12, and pins its own JAX.",
}
# The errors grow with the position, so the join check's few tokens may not show them. vLLM's TPU
# backend uses Llama 3's formula for every kind of scaling, and SGLang-Jax's Qwens use none.
_WRONG_SCALINGS = {
    ("vllm", "llama"): ("linear", "yarn"),
    ("vllm", "qwen2"): ("linear", "yarn"),
    ("vllm", "qwen3"): ("linear", "yarn"),
    ("sglang", "llama"): ("linear",),
    ("sglang", "qwen2"): ("linear", "yarn", "llama3"),
    ("sglang", "qwen3"): ("linear", "yarn", "llama3"),
}
_FIND = "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))"


def make_engine(config: RunConfig) -> Engine:
    name = config.sampler.engine
    check_engine(config)
    if not importlib.util.find_spec(_PACKAGES[name]):
        raise _missing(name, sys.executable)
    if name == "jax":
        from tunix_sampler.engines.embedded.engine import EmbeddedEngine

        return EmbeddedEngine(config)
    from tunix_sampler.engines.external.engine import ExternalEngine
    from tunix_sampler.engines.external.sglang_backend import SglangBackend
    from tunix_sampler.engines.external.vllm_backend import VllmBackend

    return ExternalEngine(config, VllmBackend(config) if name == "vllm" else SglangBackend(config))


def check_installed(config: RunConfig) -> None:
    """Raises InputError if `tunixctl train` could not start this sampler. Imports no engine."""
    name, python = config.sampler.engine, config.sampler.python
    check_engine(config)
    if python is None:
        if not importlib.util.find_spec(_PACKAGES[name]):
            raise _missing(name, sys.executable)
        return
    command = [str(python), "-P", "-c", _FIND, _PACKAGES[name], "tunix_sampler"]
    try:
        found = subprocess.run(command, capture_output=True, check=False).returncode == 0
    except OSError as error:
        raise InputError(
            f"sampler.python: {python} cannot be run: {error.strerror}. Name the `bin/python` of "
            "the engine's environment."
        ) from error
    if not found:
        raise _missing(name, str(python))


def check_engine(config: RunConfig) -> None:
    """Refuses what the engine cannot do, or would get wrong. It need not be installed."""
    check_context(config)
    keys = read_config(model_folder(config.model))
    family, scaling = str(keys.get("model_type")), rope_type(keys)
    if scaling in _WRONG_SCALINGS.get((config.sampler.engine, family), ()):
        raise InputError(
            f"sampler.engine: `{config.sampler.engine}` gets this model's `{scaling}` rotary scaling "
            "wrong, so it would sample from another model than the trainer's. Use `jax`, or take "
            "`rope_scaling` out of the model's config.json."
        )
    if (config.sampler.engine, family) == ("sglang", "gemma3_text"):
        raise InputError("sampler.engine: SGLang-Jax has no Gemma 3. Use `vllm` or `jax`.")
    if config.sampler.engine == "sglang" and family.startswith(("qwen3_moe", "qwen3_5")):
        raise InputError(
            f"sampler.engine: `sglang` cannot be sent the weights of `{family}`. Use `vllm` or `jax`."
        )
    if config.sampler.engine == "vllm":
        _check_vllm(config, family)


def _check_vllm(config: RunConfig, family: str) -> None:
    if family.startswith("gemma") and precision(config) == "float32":
        raise InputError("precision: vLLM cannot load Gemma in float32. Use `bfloat16`.")
    model = read_model_config(model_folder(config.model))
    if family == "qwen2" and (config.sampler.tensor_parallel or 1) > model.kv_heads:
        raise InputError(
            "sampler.tensor_parallel: vLLM cannot load Qwen 2.5 onto more devices than it has key "
            f"heads. Set it to {model.kv_heads} at most, and on GKE choose a "
            "deploy.sampler.topology to match, with more replicas."
        )
    if model.experts and model.window:
        raise InputError(
            "sampler.engine: `vllm` does not serve a mixture of experts with `use_sliding_window`. "
            "Use `jax`."
        )
    if model.linear and model.linear.key_size != model.linear.value_size:
        raise InputError(
            "sampler.engine: `vllm` needs linear_key_head_dim and linear_value_head_dim to be equal, "
            f"and they are {model.linear.key_size} and {model.linear.value_size}. Use `jax`."
        )
    _check_vllm_shards(config, model)
    for section in ("rollout", "eval"):
        temperature = getattr(config, section).temperature
        if temperature and not 0.01 <= temperature <= 2:
            raise InputError(f"{section}.temperature: vLLM takes 0.01 to 2, not {temperature}.")


def _check_vllm_shards(config: RunConfig, model: ModelConfig) -> None:
    """Each device must get an equal share of the experts, and of linear attention's heads."""
    devices, sizes = config.sampler.tensor_parallel or 1, {}
    if model.linear:
        sizes["linear_num_key_heads"] = model.linear.key_heads
    if model.experts:
        if splits_by_expert(config, model):
            sizes["num_experts"] = model.experts.count
        else:
            sizes["moe_intermediate_size"] = model.experts.width
        sizes["shared_expert_intermediate_size"] = model.experts.shared_width
    for key, size in sizes.items():
        if size % devices:
            raise InputError(
                f"sampler.tensor_parallel: vLLM cannot split the model's {key} ({size}) over "
                f"{devices} devices. Choose a number that divides it."
            )


def _missing(name: str, python: str) -> InputError:
    return InputError(
        f"sampler.engine: {python} lacks {name}, or the sampler. Install both in an environment of "
        f"their own, with `python -m pip install {_REQUIREMENTS[name]}`, and set sampler.python to "
        f"that environment's Python.{_NOTES[name]}"
    )
