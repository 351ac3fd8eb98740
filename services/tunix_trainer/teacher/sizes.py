"""What a teacher takes of each of its devices. It needs no JAX, so it is known before a run starts."""

from tunix_common.config import RunConfig
from tunix_common.errors import InputError
from tunix_common.models.config import ModelConfig
from tunix_common.models.mesh import teacher_mesh
from tunix_trainer.planning.sizes import model_sizes

# A chunk of the output head, in float32: its logits, and their softmax.
_LOGIT_BYTES = 1024 * 4 * 2
# What a layer holds at once of each token, in units of the model's width. Assumed.
_LIVE_WIDTHS = 16
# For the runtime, the compiled programs and fragmentation.
_OVERHEAD = 1.05


def teacher_bytes(config: RunConfig, model: ModelConfig, devices: int, precision: str) -> float:
    """Its share of the weights, and an estimate of what the longest row adds."""
    mesh, sizes = teacher_mesh(model, devices), model_sizes(model, None, precision)
    row = max(config.train.buckets or [config.rollout.max_episode_tokens])
    held = sizes.weights / mesh.fsdp + _LIVE_WIDTHS * model.width * row
    if mesh.fsdp > 1:  # The head, or one layer, is gathered while it is used.
        held += max(model.vocabulary * model.width, sizes.weights / model.layers)
    return _OVERHEAD * (held * sizes.element_bytes + _LOGIT_BYTES * model.vocabulary) / mesh.tensor


def check_teacher_fits(needed: float, capacity: float | None, cure: str) -> None:
    if capacity is not None and needed > capacity:
        raise InputError(
            f"The teacher does not fit: it would need about {needed / 2**30:.1f} GiB on each of its "
            f"devices, which has {capacity / 2**30:.1f}. {cure}, or choose a smaller train.teacher."
        )
