"""tunixctl manifests"""

import sys

from tunix_common.errors import InputError
from tunix_console.commands import Overrides, RunFile


def manifests(run_file: RunFile, overrides: Overrides = None) -> None:
    """Print the run's Kubernetes objects, for `kubectl apply -f -`.

    Pods on TPUs request the host memory that `tunixctl plan` models, unless the run file gives it.
    """
    from tunix_common.config.load import read_run_file
    from tunix_console.deploy.layout import plan_layout
    from tunix_console.deploy.memory import modelled_memory
    from tunix_console.deploy.render import render
    from tunix_console.deploy.yaml_text import to_yaml

    keys, config = read_run_file(run_file, overrides or [])
    layout = plan_layout(config)
    try:
        memory = modelled_memory(config, layout)
    except InputError as error:
        memory = {}
        print(
            "Note: the model could not be read here, so the trainer and the samplers request a "
            "default amount of memory, which is too little for a large model. To choose it, set "
            f"deploy.trainer.memory and deploy.sampler.memory.\n  {error}",
            file=sys.stderr,
        )
    print(to_yaml(*render(keys, config, memory)), end="")
