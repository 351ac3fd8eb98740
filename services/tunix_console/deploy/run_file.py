"""The run file as the pods get it: the user's own keys, with the cluster's addresses and folders."""

from pathlib import Path
from typing import Any

from tunix_common.config import RunConfig
from tunix_common.config.base import OverrideText
from tunix_common.errors import InputError
from tunix_console.deploy import objects
from tunix_console.deploy.layout import ClusterLayout, trainer_hosts
from tunix_console.deploy.yaml_text import to_yaml

PORT = 7400
_KEEP_STEPS = 10


def deployed_run_file(keys: dict[str, Any], config: RunConfig, layout: ClusterLayout) -> str:
    """`keys` are the run file's, with its overrides. Its paths stay relative to the project."""
    (base,) = objects.read("base/run.yaml")
    hosts = {name: f"{service}:{PORT}" for name, service in layout.environments.items()}
    train = {"checkpoint_dir": layout.checkpoint_dir or base["train"]["checkpoint_dir"]}
    train["hosts"] = trainer_hosts(config, layout)
    network = base["network"] | {"environments": hosts}
    if config.teacher:
        network["teachers"] = f"teacher:{PORT}"
    if config.network.tls:
        network["tls"] = keys["network"]["tls"]
    deployed = keys | {
        "run_dir": base["run_dir"],
        "network": network,
        "telemetry": (keys.get("telemetry") or {}) | base["telemetry"],
        "train": keys["train"] | train,
    }
    if layout.sampler and config.sampler.engine != "jax" and not config.sampler.tensor_parallel:
        # Left to themselves, these engines would use one of the pod's devices.
        deployed["sampler"] = keys["sampler"] | {"tensor_parallel": layout.sampler.tpu.devices}
    if episodes := _episodes(keys.get("episodes") or {}, config, layout):
        deployed["episodes"] = episodes
    # Without the `deploy` section, a change to it alone does not restart the services.
    deployed.pop("deploy", None)
    _check_paths(deployed)
    return to_yaml(deployed)


def _episodes(keys: dict[str, Any], config: RunConfig, layout: ClusterLayout) -> dict[str, Any]:
    """With `deploy.bucket`, old episodes go there, unless the `episodes` section says otherwise."""
    if (archive := config.episodes.archive) and "://" not in archive:
        raise InputError(
            f"episodes.archive: a pod would lose the folder {archive}. Name a gs:// folder, or leave "
            "it out and set deploy.bucket."
        )
    if not config.deploy.bucket or keys.get("keep_steps", _KEEP_STEPS) is None:
        return keys
    archive = f"{config.deploy.bucket.rstrip('/')}/{layout.namespace}/episodes"
    return {"keep_steps": _KEEP_STEPS, "archive": archive} | keys


def _check_paths(value: Any, key: str = "") -> None:
    if isinstance(value, dict | list):
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_paths(item, f"{key}.{part}".lstrip("."))
    elif isinstance(value, str) and value.startswith(("../", "~/")):
        raise InputError(
            f"{key}: `{value}` is outside the run file's folder, which is all that the images hold. "
            "Move it there."
        )
    elif (
        isinstance(value, OverrideText)
        and "/" in value
        and Path(value).exists()
        and value[0] != "/"
    ):
        raise InputError(f"{key}: put the path `{value}` in the run file, relative to that file.")
