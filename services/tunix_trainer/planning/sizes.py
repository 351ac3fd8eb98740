"""How large a model is, from its configuration alone, so that making manifests needs no JAX."""

from dataclasses import dataclass

from tunix_common.config.lora import LoraConfig
from tunix_common.models.config import ModelConfig


@dataclass(frozen=True)
class ModelSizes:
    """Counts of a model's weights. Norms and biases, under a thousandth of them, are left out."""

    weights: int
    multiplied: int
    """Those that each token is multiplied by: all but an embedding that is only looked up."""
    adapter: int
    """Those of the LoRA adapter, or 0 if every weight is trained."""
    largest_tensor: int
    cached: int
    """The keys and values that one token leaves in a sampler's cache."""
    element_bytes: int
    """In the samplers' precision."""

    @property
    def trained(self) -> int:
        return self.adapter or self.weights

    @property
    def published_bytes(self) -> int:
        """A full copy of one version, as it goes to a sampler."""
        return self.trained * self.element_bytes

    @property
    def cached_token_bytes(self) -> int:
        return self.cached * self.element_bytes

    @property
    def training_flops(self) -> int:
        """For one token, as MFU counts them. A frozen weight needs no gradient of its own."""
        return (4 if self.adapter else 6) * self.multiplied


def model_sizes(
    model: ModelConfig, lora: LoraConfig | None = None, precision: str = "bfloat16"
) -> ModelSizes:
    """`precision` is the run file's, in which `auto` means a TPU's bfloat16."""
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    # Each matrix of a layer has the model's width on one side, and this on the other.
    sides = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "o_proj": queries}
    sides |= dict.fromkeys(["gate_proj", "up_proj", "down_proj"], model.mlp_width)
    head = model.vocabulary * model.width
    multiplied = model.layers * model.width * sum(sides.values()) + head
    adapter = 0
    if lora:
        adapter = model.layers * lora.rank * sum(model.width + sides[n] for n in set(lora.targets))
    return ModelSizes(
        weights=multiplied if model.tied_head else multiplied + head,
        multiplied=multiplied,
        adapter=adapter,
        largest_tensor=max(head, model.width * max(sides.values())),
        cached=2 * model.layers * keys,
        element_bytes=4 if precision == "float32" else 2,
    )
