"""The whole run file, and the rules that span its sections."""

import json
import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, ValidationInfo, field_validator, model_validator

from tunix_common.config.base import HUB_NAME, LocalPath, Section, resolve
from tunix_common.config.credentials import Credentials
from tunix_common.config.deploy import DeployConfig
from tunix_common.config.devices import Devices
from tunix_common.config.environments import EnvironmentConfig
from tunix_common.config.episodes import EpisodesConfig
from tunix_common.config.faults import FaultsConfig
from tunix_common.config.network import NetworkConfig
from tunix_common.config.pipeline import EvalConfig, PipelineConfig, RolloutConfig, Sampling
from tunix_common.config.sampler import SamplerConfig
from tunix_common.config.telemetry import TelemetryConfig
from tunix_common.config.train import TrainConfig

_FIRST_ENVIRONMENT_PORT = 7410


class RunConfig(Section):
    """A checked run file, with its defaults filled in and its paths made absolute.

    Every service loads the same file, with `load_run_file`, and reads the sections that it needs.
    """

    model: str
    """A model's name on the Hugging Face Hub, or its folder. A run keeps the commit that it began
    with, and `NAME@COMMIT` chooses one."""
    run_dir: LocalPath
    """The run folder."""
    seed: NonNegativeInt = 0
    """Seeds the order of tasks, the environments and the sampling."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """What trainer and samplers compute in. `auto` is bfloat16 on a TPU and on a GPU that has it,
    and otherwise float32."""
    devices: Devices = "auto"
    """How `tunixctl train` uses [this machine's accelerators](one-machine.md): `auto`, `shared`, or
    counts of chips or cards, as in `{trainer: 4, sampler: 4}`."""
    environments: list[EnvironmentConfig] = Field(min_length=1)
    rollout: RolloutConfig = RolloutConfig()
    pipeline: PipelineConfig = PipelineConfig()
    eval: EvalConfig = EvalConfig()
    sampler: SamplerConfig = SamplerConfig()
    train: TrainConfig
    episodes: EpisodesConfig = EpisodesConfig()
    faults: FaultsConfig = FaultsConfig()
    network: NetworkConfig = NetworkConfig()
    telemetry: TelemetryConfig = TelemetryConfig()
    deploy: DeployConfig = DeployConfig()

    @field_validator("model", mode="before")
    @classmethod
    def _folder_or_name(cls, model: Any, info: ValidationInfo) -> Any:
        if not isinstance(model, str):
            return model
        folder = resolve(model, info)
        if folder.is_dir():
            return str(folder)
        name, at, commit = model.partition("@")
        if not re.fullmatch(HUB_NAME, name):
            raise ValueError(f"the folder {folder} does not exist")
        if at and not re.fullmatch("[0-9a-f]{40}", commit):
            raise ValueError(f"after the `@`, expected a commit's 40 digits, found `{commit}`")
        return model

    def model_post_init(self, context: Any) -> None:
        for environment in self.environments:
            environment._has_teacher = self.train.teacher is not None

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        names = [environment.name for environment in self.environments]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"environments: two are named `{min(repeated)}`")
        if unknown := self.network.environments.keys() - names:
            raise ValueError(f"network.environments: no environment is named `{min(unknown)}`")
        if self.deploy.trainer.pathways and self.train.libtpu_flags:
            raise ValueError(
                "train.libtpu_flags: under Pathways the trainer does not load libtpu. Leave this key "
                "out, and add the flags to the arguments of Pathways' proxy"
            )
        if self.eval.api and self.train.steps != 0:
            raise ValueError(
                "eval.api: a model behind an API can be scored, and not trained. Give these keys to "
                "`tunixctl eval`, as overrides"
            )
        longest = self.rollout.max_episode_tokens
        for key, size in [
            ("train.buckets", max(self.train.buckets or [longest])),
            ("sampler.cache_tokens", self.sampler.cache_tokens or longest),
        ]:
            if size < longest:
                raise ValueError(
                    f"{key}: {size} cannot hold rollout.max_episode_tokens ({longest})"
                )
        return self

    @property
    def checkpoint_dir(self) -> str:
        return self.train.checkpoint_dir or str(Path(self.run_dir, "checkpoints"))

    @property
    def eval_sampling(self) -> Sampling:
        own = self.eval
        temperature = self.rollout.temperature if own.temperature is None else own.temperature
        return Sampling(temperature, own.top_p, own.top_k or 0)

    @property
    def credentials(self) -> Credentials:
        """What a client of this run's services needs. It names files, and holds no secret."""
        network = self.network
        token_file = self.run_dir / "token" if network.uses_run_token else network.token_file
        if not (tls := network.tls):
            return Credentials(token_file=token_file)
        own = tls.model_dump(include={"certificate", "key"}) if tls.mutual else {}
        return Credentials(
            token_file=token_file, tls=True, ca=tls.ca, server_name=tls.server_name, **own
        )

    @property
    def teacher(self) -> str | None:
        """`train.teacher`, unless the run only evaluates, and so needs none."""
        return None if self.train.steps == 0 else self.train.teacher

    @property
    def scorers(self) -> list[str]:
        """The run's judges and its teacher. A rollout worker must have all of the broker's."""
        judges = [f"judge for `{e.name}`" for e in self.environments if e.judge]
        return [*judges, "teacher"] if self.teacher else judges

    def environment(self, name: str) -> EnvironmentConfig:
        return {environment.name: environment for environment in self.environments}[name]

    def rollout_of(self, environment: EnvironmentConfig) -> RolloutConfig:
        """The `rollout` section, with this environment's own limits."""
        return self.rollout.model_copy(update=environment.rollout.model_dump(exclude_none=True))

    def sampling_settings(self) -> dict[str, str]:
        """What a rollout worker must share with the run, as JSON by dotted key.

        Tokens that were sampled at another temperature than the trainer's would bias the ratio.
        """
        return {
            "rollout.temperature": json.dumps(float(self.rollout.temperature)),
            "eval.temperature": json.dumps(self.eval.temperature),
            "eval.top_p": json.dumps(self.eval.top_p),
            "eval.top_k": json.dumps(self.eval.top_k),
        }

    def addresses_of(self, environment: EnvironmentConfig) -> list[str]:
        """Where an environment is served: its remote servers, or else its hosts."""
        port = _FIRST_ENVIRONMENT_PORT + self.environments.index(environment)
        hosts = self.network.environments.get(environment.name, [f"127.0.0.1:{port}"])
        return environment.address or hosts
