"""How much host memory the pods that hold weights request: what `tunixctl plan` models."""

from tunix_common.config import RunConfig
from tunix_common.models.config import read_model_config
from tunix_common.models.hub import model_folder
from tunix_console.deploy.layout import ClusterLayout
from tunix_trainer.planning.host_memory import host_memory_gib
from tunix_trainer.planning.sizes import model_sizes


def modelled_memory(config: RunConfig, layout: ClusterLayout) -> dict[str, str]:
    """A request for each service on TPUs that has no `memory` in the run file.

    Only if there is such a service does it read the model, and raise InputError if it cannot.
    """
    roles = [role for role in ("trainer", "sampler") if not getattr(config.deploy, role).memory]
    if not layout.trainer or not roles:
        return {}
    model = read_model_config(model_folder(config.model))
    sizes = model_sizes(model, config.train.lora, config.precision)
    needed = host_memory_gib(config, sizes, layout.trainer.tpu)
    return {role: f"{needed[role]}Gi" for role in roles}
