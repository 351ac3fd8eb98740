"""Decides what a run file means on a cluster, and refuses what cannot work there.

That includes how GKE offers a TPU slice: by the labels of its nodes.
"""

import re
from dataclasses import dataclass

from tunix_common.config import RunConfig
from tunix_common.config.deploy import OnTpu
from tunix_common.errors import InputError
from tunix_common.models.slices import Slice, slice_of

_LONGEST_NAME = 63
_ENVIRONMENT_PREFIX = "environment-"
# For each chip: its accelerator label, and its name in Pathways.
_GKE = {
    "v5e": ("tpu-v5-lite-podslice", "tpuv5e"),
    "v6e": ("tpu-v6e-slice", "tpuv6e"),
    "v5p": ("tpu-v5p-slice", "tpuv5"),
    "tpu7x": ("tpu7x", "tpu7x"),
}
_PLACEMENT_POLICY = "cloud.google.com/placement-policy-name"


@dataclass(frozen=True)
class NodePool:
    """The GKE nodes of one TPU slice, and the labels that select them."""

    tpu: Slice
    labels: dict[str, str]
    pathways_type: str


def node_pool(key: str, pods: OnTpu) -> NodePool | None:
    """The pool that these pods ask for, or None for a CPU. `key` names them in errors."""
    if pods.tpu is None or pods.topology is None:
        return None
    tpu = slice_of(pods.tpu, pods.topology, key)
    label, pathways_name = _GKE[pods.tpu]
    if pods.tpu == "tpu7x" and tpu.hosts > 1 and _PLACEMENT_POLICY not in pods.node_selector:
        raise InputError(
            f"{key}.node_selector: a tpu7x slice of several VMs needs `{_PLACEMENT_POLICY}`, with "
            "the name of its node pool's workload policy."
        )
    labels = {
        "cloud.google.com/gke-tpu-accelerator": label,
        "cloud.google.com/gke-tpu-topology": pods.topology,
    }
    # Pathways has a name of its own for the VMs that hold eight chips.
    suffix = "1t" if tpu.chips_per_host == 8 else ""
    return NodePool(tpu, labels, f"{pathways_name}{suffix}:{pods.topology}")


@dataclass(frozen=True)
class ClusterLayout:
    """Where a run goes on Kubernetes. `plan_layout` decides it, and `render` applies it.

    `trainer`, `sampler` and `teacher` are their TPU node pools, or None in a run on CPUs. A run that
    samples nothing has no `sampler`.
    """

    namespace: str
    overlay: str
    """The folder in `k8s/overlays` to start from."""
    trainer: NodePool | None
    sampler: NodePool | None
    environments: dict[str, str]
    """The name of each hosted environment's Deployment and Service."""
    checkpoint_dir: str | None
    """A `gs://` folder, or None for a volume."""
    teacher: NodePool | None = None


def plan_layout(config: RunConfig) -> ClusterLayout:
    deploy = config.deploy
    trainer = node_pool("deploy.trainer", deploy.trainer)
    sampler = node_pool("deploy.sampler", deploy.sampler) if config.needs_sampler else None
    namespace = _namespace(config)
    _check_name("deploy.name", namespace, _LONGEST_NAME)
    layout = ClusterLayout(
        namespace,
        _overlay(config, trainer, sampler),
        trainer,
        sampler,
        _environments(config),
        bucket_folder(config),
        (node_pool("deploy.teacher", deploy.teacher) or sampler) if config.teacher else None,
    )
    for role, pool in [("sampler", sampler), ("teacher", layout.teacher)]:
        if pool and pool.tpu.hosts > 1:
            raise InputError(
                f"deploy.{role}.topology: {getattr(deploy, role).topology} spans {pool.tpu.hosts} VMs, "
                f"and a {role} runs on one. Choose a smaller topology, and more replicas."
            )
    if layout.teacher and not sampler:
        raise InputError("deploy.teacher.tpu: give the trainer and the sampler TPUs too, or none.")
    if layout.overlay != "cpu" and not layout.checkpoint_dir:
        raise InputError(
            "deploy.bucket: a run on TPUs keeps its checkpoints in a gs:// folder. Name one."
        )
    return layout


def trainer_hosts(config: RunConfig, layout: ClusterLayout) -> int:
    """`train.hosts` on the cluster. Under Pathways, one process drives the whole slice."""
    return layout.trainer.tpu.hosts if layout.trainer and layout.overlay != "pathways" else 1


def bucket_folder(config: RunConfig) -> str | None:
    """Where the deployed run keeps its checkpoints, unless that is a volume."""
    if "://" in config.checkpoint_dir:
        return config.checkpoint_dir
    if not config.deploy.bucket:
        return None
    return f"{config.deploy.bucket.rstrip('/')}/{_namespace(config)}/checkpoints"


def _namespace(config: RunConfig) -> str:
    return config.deploy.name or _as_name(config.run_dir.name)


def _overlay(config: RunConfig, trainer: NodePool | None, sampler: NodePool | None) -> str:
    if trainer and (sampler or not config.needs_sampler):
        if config.deploy.trainer.pathways:
            return "pathways"
        return "gke-multi-host" if trainer.tpu.hosts > 1 else "gke-single-host"
    if trainer or sampler or config.deploy.trainer.pathways:
        raise InputError(
            "deploy: give `tpu` and `topology` to both the trainer and the sampler, or to neither. "
            "They must compute in the same precision."
        )
    return "cpu"


def _environments(config: RunConfig) -> dict[str, str]:
    names: dict[str, str] = {}
    for environment in config.environments:
        if environment.cls:
            name = _as_name(environment.name)
            _check_name("environments.name", name, _LONGEST_NAME - len(_ENVIRONMENT_PREFIX))
            if _ENVIRONMENT_PREFIX + name in names.values():
                raise InputError(
                    f"environments.name: two would both be `{name}` in Kubernetes. Rename one."
                )
            names[environment.name] = _ENVIRONMENT_PREFIX + name
    return names


def _as_name(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


def _check_name(key: str, name: str, longest: int) -> None:
    if len(name) > longest:
        raise InputError(
            f"{key}: `{name}` has {len(name)} characters, and Kubernetes leaves room for {longest}."
        )
    if not name or name != _as_name(name):
        raise InputError(
            f"{key}: `{name}` is no Kubernetes name. Use lower-case letters, digits and `-`."
        )
