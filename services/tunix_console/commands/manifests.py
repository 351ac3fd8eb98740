"""tunixctl manifests"""

import sys
from typing import Annotated

import typer

from tunix_console.commands import Overrides, RunFile


def manifests(
    run_file: RunFile,
    overrides: Overrides = None,
    doctor: Annotated[
        bool,
        typer.Option(
            "--doctor", help="In place of the run, a Job that runs `doctor` on the trainer's slice."
        ),
    ] = False,
) -> None:
    """Check the run, and print its Kubernetes objects, for `kubectl apply -f -`.

    Pods on TPUs request the host memory that `tunixctl plan` models, unless the run file gives it.
    """
    from tunix_common.config.load import read_run_file
    from tunix_console.deploy import checks
    from tunix_console.deploy.layout import plan_layout
    from tunix_console.deploy.render import render
    from tunix_console.deploy.sizing import check_fit, fit_teacher, memory_requests
    from tunix_console.deploy.yaml_text import to_yaml

    def note(text: str) -> None:
        print(f"Note: {text}", file=sys.stderr)

    keys, config = read_run_file(run_file, overrides or [])
    layout = plan_layout(config)
    checks.check_settings(config, layout, note)
    project = run_file.absolute().parent.resolve()
    checks.check_model_folder(keys["model"], config, project)
    checks.check_project(config, project, note)
    memory = {}
    if (model := checks.read_model(config, layout, note)) and layout.trainer:
        check_fit(config, model, layout.trainer.tpu)
        memory = memory_requests(config, model, layout.trainer.tpu, note)
    if config.teacher and (teacher := checks.read_teacher(config, note)) and layout.teacher:
        memory |= fit_teacher(config, teacher, layout.teacher.tpu)
    print(to_yaml(*render(keys, config, memory, doctor)), end="")
