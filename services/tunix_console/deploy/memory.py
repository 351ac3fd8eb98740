"""How much host memory the pods that hold weights request: what `tunixctl plan` models."""

from tunix_common.config import RunConfig
from tunix_common.models.config import ModelConfig
from tunix_common.models.slices import Slice
from tunix_trainer.planning.host_memory import host_memory_gib
from tunix_trainer.planning.sizes import model_sizes


def modelled_memory(config: RunConfig, model: ModelConfig, trainer: Slice) -> dict[str, str]:
    """A request for each service on TPUs that has no `memory` in the run file."""
    roles = [role for role in ("trainer", "sampler") if not getattr(config.deploy, role).memory]
    sizes = model_sizes(model, config.train.lora, config.precision)
    needed = host_memory_gib(config, sizes, trainer)
    return {role: f"{needed[role]}Gi" for role in roles}
