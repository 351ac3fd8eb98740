"""Finds what is wrong with a run before it is applied, and so before it holds a chip.

The machine that renders the manifests may lack what the pods have: the model's token, a package of the
images, a file in a Secret. What it cannot check it notes, and the pods check that as they start.
"""

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tunix_broker.tasks.inputs import open_source
from tunix_common.config import EnvironmentConfig, RunConfig
from tunix_common.config.environments import RubricConfig
from tunix_common.errors import InputError
from tunix_common.models.config import ModelConfig, read_model_config
from tunix_common.models.hub import STARTING_MODEL, is_run_folder, local_model_folder, model_folder
from tunix_common.models.mesh import check_axes
from tunix_common.models.teacher import check_teacher, teacher_folder
from tunix_common.workloads import ReasoningGymEnvironment
from tunix_common.workloads.checks import trial_instance
from tunix_common.workloads.harbor.folders import read_tasks
from tunix_common.workloads.sandbox.environment import Sandboxed
from tunix_console.deploy.layout import ClusterLayout, trainer_hosts
from tunix_console.local import preflight
from tunix_console.local.demonstrations import check_demonstrations
from tunix_environment.loading import load_environment

Note = Callable[[str], None]

_ROLES = ("broker", "rollout", "environment", "sampler", "trainer")
_LOOPBACK = re.compile(r"\b(127\.0\.0\.1|localhost):\d")
# A registry's host, which may be left out, and then a path in lower case.
_IMAGE = re.compile(
    r"([\w.-]+(:\d+)?/)?[a-z0-9][a-z0-9._-]*(/[a-z0-9._-]+)*(:\w[\w.-]*)?(@\w+:[0-9a-f]+)?"
)


def check_settings(config: RunConfig, layout: ClusterLayout, note: Note) -> None:
    if is_run_folder(config.model) or Path(config.model) == config.run_dir / STARTING_MODEL:
        raise InputError(
            "model: the pods cannot read an earlier run's folder. Write its model out with `tunixctl "
            "export`, and name a copy of that on the Hub or in the run file's folder."
        )
    deploy = config.deploy
    images = {f"deploy.{role}.image": getattr(deploy, role).image for role in _ROLES}
    if config.teacher:
        images["deploy.teacher.image"] = deploy.teacher.image
    if not all(images.values()):
        images["deploy.images"] = f"{deploy.images.rstrip('/')}/broker"
    for key, image in images.items():
        if image and not _IMAGE.fullmatch(image):
            raise InputError(
                f"{key}: `{image}` cannot be an image's name, which is in lower case. Replace any "
                "placeholder, such as PROJECT, with your own registry's name."
            )
    if layout.trainer and "deploy.images" in images and "images" not in deploy.model_fields_set:
        note("deploy.images names no registry, so GKE's nodes will not find the images.")
    if any(
        name in f"{deploy.images}/ {deploy.bucket}/" for name in ("/my-project/", "/my-bucket/")
    ):
        note("`deploy` still has the guide's `my-project` or `my-bucket`. Is that really yours?")
    if layout.trainer:
        check_axes(config, layout.trainer.tpu.devices)
    hosts = trainer_hosts(config, layout)
    if "hosts" in config.train.model_fields_set and config.train.hosts != hosts:
        note(
            f"train.hosts is {config.train.hosts}, but on a cluster deploy.trainer decides it, and "
            f"makes it {hosts}."
        )
    variables = deploy.env | deploy.broker.env
    if config.telemetry.wandb and not variables.keys() & {"WANDB_API_KEY", "WANDB_MODE"}:
        note(
            "telemetry.wandb needs a key in the broker's pod. Put it in a Secret, and write "
            "`env: {WANDB_API_KEY: {secret: NAME, key: KEY}}` under deploy.broker."
        )


def check_project(config: RunConfig, project: Path, note: Note) -> None:
    """Loads the user's code and reads the tasks, as `tunixctl train` does before it starts."""
    with _as_far_as_possible("The algorithm's functions", note):
        preflight.check_algorithm(config)
    for environment in config.environments:
        with _as_far_as_possible(f"The code of {environment.name}", note), _as_in_its_pod(config):
            preflight.check_code(environment)
            _check_sandboxes(config, environment)
        with _as_far_as_possible(f"The judge of {environment.name}", note), _as_in_its_pod(config):
            preflight.check_judge(config, environment)
        _check_judges_key(config, environment, note)
        if _LOOPBACK.search(f"{environment.args} {environment.address} {environment.judge}"):
            note(f"{environment.name} names a loopback address. In a pod, that is the pod itself.")
        preflight.warn_of_unplayed_tasks(config, environment, note)
        for key in config.sources_of(environment):
            source, what = getattr(environment, key), f"The {key} of {environment.name}"
            path = source.file or source.harbor
            if path and _is_left_out(path, project):
                raise InputError(
                    f"{what} are at {path}, which the images will not hold. Put them in {project}, "
                    "outside `runs`, and name them in the run file."
                )
            if source.dataset or (path and not path.is_relative_to(project)):
                note(f"{what} are not in the run file's folder, so the broker first reads them.")
                continue
            with _as_far_as_possible(what, note):
                tasks = open_source(config, environment, key)
                preflight.check_prompt(environment, key, tasks[0])
                if key == "demonstrations":
                    _check_fit(config, environment, tasks, note)
            if source.harbor:
                for task in itertools.islice(read_tasks(source.harbor), source.limit):
                    task.check_for_kubernetes()


def _check_judges_key(config: RunConfig, environment: EnvironmentConfig, note: Note) -> None:
    rubric, variables = environment.judge, config.deploy.env | config.deploy.rollout.env
    if isinstance(rubric, RubricConfig) and not (rubric.key_file or "OPENAI_API_KEY" in variables):
        note(
            f"The judge of {environment.name} has no key. If it needs one, put it in a Secret, and "
            "write `env: {OPENAI_API_KEY: {secret: NAME, key: KEY}}` under deploy.rollout."
        )


def _check_fit(
    config: RunConfig, environment: EnvironmentConfig, demonstrations: Sequence[str], note: Note
) -> None:
    try:
        model_folder(config.model)
    except InputError:
        note(
            f"Without the model's tokenizer, the demonstrations of {environment.name} could not be "
            "measured. One that does not fit will be a failed episode."
        )
    else:
        check_demonstrations(config, environment, demonstrations, note)


def _is_left_out(path: Path, project: Path) -> bool:
    """Any other path outside the project may be one that only the pods have, such as a Secret's."""
    if path.is_relative_to(project):
        return path.relative_to(project).parts[:1] == ("runs",)
    return path.parent == Path.cwd()  # An override's path is relative to the working directory.


def _check_sandboxes(config: RunConfig, environment: EnvironmentConfig) -> None:
    if not environment.cls or not issubclass(
        (hosted := load_environment(environment)).cls, Sandboxed
    ):
        return
    trial_instance(hosted.cls, hosted.args | hosted.code)
    is_optional = issubclass(hosted.cls, ReasoningGymEnvironment) and "sandbox" not in hosted.args
    has_docker = "DOCKER_HOST" in config.deploy.env | config.deploy.environment.env
    if not (config.deploy.environment.sandboxes or is_optional or has_docker):
        raise InputError(
            f"{environment.name} runs in sandboxes. Set `deploy.environment.sandboxes: true`."
        )


@contextlib.contextmanager
def _as_in_its_pod(config: RunConfig) -> Iterator[None]:
    """Code may read its pod's variables as it is imported. A Secret's gets a stand-in."""
    given = config.deploy.env | config.deploy.environment.env | config.deploy.rollout.env
    added = given.keys() - os.environ.keys()
    for name in added:
        os.environ[name] = value if isinstance(value := given[name], str) else "secret"
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def check_model_folder(named: str, config: RunConfig, project: Path) -> None:
    """`named` is the pods' `model`. On the command line it may have meant a folder that they lack."""
    here = Path(config.model)
    if here.is_absolute() and here.is_dir() and not (project / Path(named).expanduser()).is_dir():
        raise InputError(
            f"model: the pods would not find {here}, since the images hold only the run file's "
            "folder. Move it there, or name a model on the Hub."
        )


def read_model(config: RunConfig, layout: ClusterLayout, note: Note) -> ModelConfig | None:
    """Checks the model's configuration and tokenizer, if they can be had. No weights are fetched."""
    try:
        # Without a slice to fit, the model is not worth a download.
        folder = (model_folder if layout.trainer else local_model_folder)(config.model)
    except InputError as error:
        note(
            "The model could not be read here, so the slices were not checked against it. Unless "
            "deploy.trainer.memory and deploy.sampler.memory are set, those pods request a default "
            f"amount of memory, which is too little for a large model.\n  {error}"
        )
        return None
    if folder is None:
        note(f"`{config.model}` is no folder here. It was not checked, and must be on the Hub.")
        return None
    model = read_model_config(folder)
    with _as_far_as_possible("The chat template", note):
        preflight.check_text_files(config, folder, note)
    return model


def read_teacher(config: RunConfig, note: Note) -> ModelConfig | None:
    """Checks the teacher's configuration, and its tokenizer against the model's, if both can be had."""
    try:
        model_folder(config.model)
        teacher_folder(config)
    except InputError as error:
        note(f"The teacher could not be checked here, so it checks itself as it starts.\n  {error}")
        return None
    return check_teacher(config)


@contextlib.contextmanager
def _as_far_as_possible(what: str, note: Note) -> Iterator[None]:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints is no manifest.
            yield
    except InputError as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, ModuleNotFoundError):
            cause = cause.__cause__
        if not cause:
            raise
        note(f"{what} could not be checked here ({cause}). The images must have that module.")
