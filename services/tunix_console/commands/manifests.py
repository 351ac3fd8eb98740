"""tunixctl manifests"""

import sys

from tunix_common.errors import InputError
from tunix_console.commands import Overrides, RunFile

_UNREAD_MODEL = (
    "Note: the model could not be read here, so the slices were not checked against it, and the "
    "trainer and the samplers request a default amount of memory, which is too little for a large "
    "model. To choose it, set deploy.trainer.memory and deploy.sampler.memory."
)


def manifests(run_file: RunFile, overrides: Overrides = None) -> None:
    """Print the run's Kubernetes objects, for `kubectl apply -f -`.

    Pods on TPUs request the host memory that `tunixctl plan` models, unless the run file gives it.
    """
    from tunix_common.config.load import read_run_file
    from tunix_common.models.config import read_model_config
    from tunix_common.models.hub import model_folder
    from tunix_console.deploy.layout import plan_layout
    from tunix_console.deploy.memory import modelled_memory
    from tunix_console.deploy.render import render
    from tunix_console.deploy.yaml_text import to_yaml
    from tunix_trainer.planning.checks import check_slices

    keys, config = read_run_file(run_file, overrides or [])
    layout = plan_layout(config)
    memory = {}
    if layout.trainer and not (config.deploy.trainer.memory and config.deploy.sampler.memory):
        try:
            model = read_model_config(model_folder(config.model))
        except InputError as error:
            print(f"{_UNREAD_MODEL}\n  {error}", file=sys.stderr)
        else:
            check_slices(config, model, layout.trainer.tpu)
            memory = modelled_memory(config, model, layout.trainer.tpu)
    print(to_yaml(*render(keys, config, memory)), end="")
