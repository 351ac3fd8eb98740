"""How GKE offers a TPU slice: its node labels, and its split into VMs."""

from dataclasses import dataclass

from tunix_common.config.deploy import OnTpu
from tunix_common.errors import InputError
from tunix_common.models.slices import CHIPS, Slice

# For each chip: its accelerator label, its name in Pathways, and the most chips in one VM.
_GKE = {
    "v5e": ("tpu-v5-lite-podslice", "tpuv5e", 8),
    "v6e": ("tpu-v6e-slice", "tpuv6e", 8),
    "v5p": ("tpu-v5p-slice", "tpuv5", 4),
    "tpu7x": ("tpu7x", "tpu7x", 4),
}
_CHIPS_IN_A_SLICES_VM = 4
_PLACEMENT_POLICY = "cloud.google.com/placement-policy-name"


@dataclass(frozen=True)
class NodePool:
    """The GKE nodes of one TPU slice: the labels that select them, and the slice's size."""

    labels: dict[str, str]
    hosts: int
    chips_per_host: int
    pathways_type: str
    devices: int
    """How many devices JAX sees in the whole slice."""


def node_pool(key: str, pods: OnTpu) -> NodePool | None:
    """The pool that these pods ask for, or None for a CPU. `key` names them in errors."""
    if pods.tpu is None or pods.topology is None:
        return None
    chip = next(chip for chip in CHIPS if chip.name == pods.tpu)
    if pods.topology not in chip.topologies:
        raise InputError(
            f"{key}.topology: {pods.tpu} has no slice of the shape `{pods.topology}`. Choose from "
            f"{', '.join(chip.topologies)}."
        )
    label, pathways_name, most_in_one_vm = _GKE[pods.tpu]
    chips = Slice(chip, pods.topology).chips
    hosts = 1 if chips <= most_in_one_vm else chips // _CHIPS_IN_A_SLICES_VM
    if pods.tpu == "tpu7x" and hosts > 1 and _PLACEMENT_POLICY not in pods.node_selector:
        raise InputError(
            f"{key}.node_selector: a tpu7x slice of several VMs needs `{_PLACEMENT_POLICY}`, with "
            "the name of its node pool's workload policy."
        )
    labels = {
        "cloud.google.com/gke-tpu-accelerator": label,
        "cloud.google.com/gke-tpu-topology": pods.topology,
    }
    # Pathways has a name of its own for the VMs that hold eight chips.
    suffix = "1t" if chips // hosts == 8 else ""
    pathways_type = f"{pathways_name}{suffix}:{pods.topology}"
    return NodePool(labels, hosts, chips // hosts, pathways_type, chips * chip.devices)
