"""The `deploy` section, from which `tunixctl manifests` makes a run's Kubernetes objects."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from tunix_common.config.base import Section, matching


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) else value


def _as_variable(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else _as_text(value)


def _as_tag(value: Any) -> Any:
    if isinstance(value, float):
        raise ValueError("as a number, a tag of 1.10 would be 1.1, so put it in quotes")
    return _as_text(value)


Quantity = Annotated[
    str,
    BeforeValidator(_as_text),
    matching(r"\d+(\.\d+)?(m|[kMGT]|[KMGT]i)?", "a quantity such as 2, 500m or 64Gi"),
]
SecretName = Annotated[
    str,
    matching(r"[a-z0-9]([-a-z0-9]{0,50}[a-z0-9])?", "up to 52 small letters, digits and hyphens"),
]

Tag = Annotated[str, BeforeValidator(_as_tag), matching(r"\w[\w.-]{0,127}", "a tag such as v1.2")]


def quantity(text: str) -> float:
    """The number that a `Quantity` stands for."""
    number = text.rstrip("mkKMGTi")
    unit = text.removeprefix(number)
    if unit.endswith("i"):
        return float(number) * 1024 ** (1 + "KMGT".index(unit[0]))
    return float(number) * {"m": 1e-3, "": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}[unit]


class FromSecret(Section):
    """A variable's value that is kept in a Secret, and so in no run file or manifest."""

    secret: SecretName
    """The name of a Secret of the run's namespace."""
    key: Annotated[str, matching(r"[\w.-]+", "letters, digits, `_`, `.` and `-`")]
    """Which of its keys holds the value."""


Variables = dict[
    Annotated[str, matching(r"[A-Za-z_]\w*", "a variable's name, such as HF_HOME")],
    Annotated[str | FromSecret, BeforeValidator(_as_variable)],
]


class Pods(Section):
    """The keys that every service has under `deploy`."""

    image: str | None = None
    """In place of the image that `images` and `tag` name."""
    cpu: Quantity | None = None
    """The cores that each pod requests."""
    memory: Quantity | None = None
    """The memory that each pod requests, as in `8Gi`. On TPUs, by default what `plan` models."""
    spot: bool = False
    """Run on Spot VMs."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """Further labels that its nodes must have."""
    secrets: list[SecretName] = Field(default_factory=list)
    """Secrets of the namespace, each mounted at `/secrets/NAME`."""
    env: Variables = Field(default_factory=dict)
    """Environment variables, which win over those of `deploy.env`."""


class Replicated(Pods):
    """The `deploy` keys of a service that can have several replicas."""

    replicas: PositiveInt | None = None
    """How many pods to begin with. By default, as many as `tunixctl train` would start."""
    max_replicas: PositiveInt | None = None
    """Turns on autoscaling, from `replicas` up to this."""


class OnTpu(Pods):
    """The `deploy` keys of a service that can run on TPUs."""

    tpu: Literal["v5e", "v6e", "v5p", "tpu7x"] | None = None
    """The chip. Without one, it runs on a CPU."""
    topology: str | None = None
    """The shape of its slice, as in `4x4`."""

    @model_validator(mode="after")
    def _chip_and_shape(self) -> Self:
        if (self.tpu is None) != (self.topology is None):
            raise ValueError("give `tpu` and `topology` together")
        return self


class SamplerPods(Replicated, OnTpu):
    """`deploy.sampler` or `deploy.teacher`. Each replica has a TPU slice of its own, of one VM."""


class TrainerPods(OnTpu):
    """`deploy.trainer`. Its slice may span several VMs."""

    pathways: bool = False
    """Drive the slice through Pathways, from one process on a CPU node."""


class EnvironmentPods(Replicated):
    """`deploy.environment`, which applies to the hosts of every environment that has a `class`."""

    gvisor: bool | None = None
    """Run under gVisor. By default, wherever the run has TPUs."""
    sandboxes: bool = False
    """Let the environments start sandbox pods, under gVisor, in the namespace `NAME-sandbox`."""


class DeployConfig(Section):
    """The `deploy` section: images, storage and each service's pods. Local runs ignore it."""

    name: str | None = None
    """The run's namespace. By default, the last part of `run_dir`."""
    images: str = "tunix-platform"
    """Where the images are: the broker's is `IMAGES/broker:TAG`."""
    tag: Tag = "latest"
    """The images' tag."""
    bucket: Annotated[str, matching(r"gs://[a-z0-9]\S+", "gs://BUCKET/FOLDER")] | None = None
    """A `gs://` folder, under which the checkpoints go into `NAME/checkpoints`. It also makes
    `NAME/episodes` the default of `episodes.archive`, and 10 that of `episodes.keep_steps`."""
    storage: Quantity = "50Gi"
    """The size of the broker's volume, and without a bucket that of the checkpoints' too."""
    secrets: list[SecretName] = Field(default_factory=list)
    """Secrets that every pod mounts at `/secrets/NAME`, such as the certificates of `network.tls`."""
    env: Variables = Field(default_factory=dict)
    """Environment variables for every service. A value is text, or `{secret: NAME, key: KEY}`."""
    broker: Pods = Pods()
    rollout: Replicated = Replicated()
    environment: EnvironmentPods = EnvironmentPods()
    sampler: SamplerPods = SamplerPods()
    teacher: SamplerPods = SamplerPods()
    """For `train.teacher`. By default each has a slice of the same shape as a sampler's."""
    trainer: TrainerPods = TrainerPods()
