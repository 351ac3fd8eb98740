"""How large a model is, from its configuration alone, so that making manifests needs no JAX."""

import math
from dataclasses import dataclass, replace

from tunix_common.config.lora import LoraConfig
from tunix_common.config.train import TrainConfig
from tunix_common.models.config import ModelConfig
from tunix_common.models.parameters import active_weights, adapter_parameters, parameters


@dataclass(frozen=True)
class ModelSizes:
    """Counts of a model's weights. Norms and biases, under a thousandth of them, are left out."""

    weights: int
    multiplied: int
    """Those that each token is multiplied by: not an embedding, nor other tokens' experts."""
    adapter: int
    """Those of the LoRA adapter, or 0 if every weight is trained."""
    largest_tensor: int
    cached: int
    """The keys and values that one token leaves in a sampler's cache."""
    element_bytes: int
    """In the samplers' precision."""
    state_bytes: int = 0
    """What linear attention carries along one sequence in a sampler."""
    critic: int = 0
    """The critic's trained weights."""
    old_critic: int = 0
    """Those of its earlier copy, which `train.value_clip` keeps in float32."""
    critic_flops: int = 0
    """What the two add to the training of one token."""

    @property
    def trained(self) -> int:
        return (self.adapter or self.weights) + self.critic

    @property
    def published_bytes(self) -> int:
        """A full copy of one version, as it goes to a sampler."""
        return (self.adapter or self.weights) * self.element_bytes

    @property
    def cached_token_bytes(self) -> int:
        return self.cached * self.element_bytes

    @property
    def training_flops(self) -> int:
        """For one token, as MFU counts them. A frozen weight needs no gradient of its own."""
        return (4 if self.adapter else 6) * self.multiplied + self.critic_flops


def run_sizes(model: ModelConfig, train: TrainConfig, precision: str = "bfloat16") -> ModelSizes:
    """The sizes of all that a run trains: the policy, and the critic if it has one."""
    sizes = model_sizes(model, train.lora, precision)
    if not train.has_critic:
        return sizes
    # The critic is the same decoder without the output head.
    whole, head = model_sizes(model, train.critic_adapter), model.vocabulary * model.width
    critic = whole.adapter or whole.weights - (0 if model.tied_head else head)
    flops = 4 if whole.adapter else 6
    if train.value_clip is not None:
        sizes, flops = replace(sizes, old_critic=critic), flops + 2
    return replace(sizes, critic=critic, critic_flops=flops * (whole.multiplied - head))


def model_sizes(
    model: ModelConfig, lora: LoraConfig | None = None, precision: str = "bfloat16"
) -> ModelSizes:
    """`precision` is the run file's, in which `auto` means a TPU's bfloat16."""
    matrices = [p for p in parameters(model).values() if len(p.row.axes) > 1]
    factors = adapter_parameters(model, lora).values() if lora else []
    element_bytes, state_bytes = 4 if precision == "float32" else 2, 0
    if linear := model.linear:
        matrices_bytes = 4 * linear.value_heads * linear.key_size * linear.value_size
        tail_bytes = element_bytes * linear.key_heads * (linear.taps - 1) * linear.channels
        state_bytes = len(linear.layers) * (matrices_bytes + tail_bytes)
    return ModelSizes(
        weights=sum(matrix.size for matrix in matrices),
        multiplied=active_weights(model),
        adapter=sum(factor.size for factor in factors),
        largest_tensor=max(math.prod(matrix.tensor_shape) for matrix in matrices),
        cached=2 * len(model.attention_layers) * model.kv_heads * model.head_size,
        element_bytes=element_bytes,
        state_bytes=state_bytes,
    )
