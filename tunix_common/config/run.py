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
from tunix_common.models.hub import STARTING_MODEL, origin_of

_FIRST_ENVIRONMENT_PORT = 7410


class RunConfig(Section):
    """A checked run file, with its defaults filled in and its paths made absolute.

    Every service loads the same file, with `load_run_file`, and reads the sections that it needs.
    """

    model: str
    """A model's name on the Hugging Face Hub, its folder, or [an earlier run's](warm-start.md#then-rl).
    A run keeps the commit or the checkpoint that it began with, and `NAME@COMMIT` chooses a commit."""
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

    @model_validator(mode="before")
    @classmethod
    def _own_copy_of_an_earlier_run(cls, keys: Any, info: ValidationInfo) -> Any:
        match keys:
            case {"model": str(model), "run_dir": str() | Path() as run_dir}:
                copy = resolve(run_dir, info) / STARTING_MODEL
                if (origin := origin_of(copy)) and origin == resolve(model, info):
                    return {**keys, "model": str(copy)}
        return keys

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

    @model_validator(mode="after")
    def _environments_suit_the_algorithm(self) -> Self:
        """A run learns either from demonstrations or from rewards. Their losses are not mixed."""
        if self.train.steps == 0:
            return self
        in_two_runs = "Train on them first, and name that run's folder as the `model` of an RL run"
        for environment in self.environments:
            key = f"environments.{environment.name}"
            if environment.demonstrations and not self.is_supervised:
                raise ValueError(
                    f"{key}: `demonstrations` need `algorithm: sft`, and cannot be mixed into "
                    f"`{self.train.algorithm}`. {in_two_runs}"
                )
            if not self.sources_of(environment):
                raise ValueError(
                    f"{key}: `algorithm: sft` learns only from `demonstrations`, and cannot be mixed "
                    f"with `tasks`. {in_two_runs}. To score this run on them, call them `eval_tasks`"
                )
        if not any(self._training_key in self.sources_of(e) for e in self.environments):
            raise ValueError(f"environments: none has `{self._training_key}` to train on")
        return self

    @model_validator(mode="after")
    def _demonstrations_are_not_sampled(self) -> Self:
        """Each is a group by itself, and the loss is that of the model's own distribution."""
        if self.is_supervised:
            evaluation = self.eval.model_copy(
                update={"temperature": self.eval_sampling.temperature}
            )
            rollout = self.rollout.model_copy(update={"group_size": 1, "temperature": 1.0})
            object.__setattr__(self, "eval", evaluation)
            object.__setattr__(self, "rollout", rollout)
        return self

    @property
    def is_supervised(self) -> bool:
        return self.train.algorithm == "sft"

    @property
    def _training_key(self) -> str:
        return "demonstrations" if self.is_supervised else "tasks"

    def sources_of(self, environment: EnvironmentConfig) -> list[str]:
        """The keys of the environment's sources that this run reads: what it trains on comes first."""
        only_scores = self.is_supervised and self.train.steps == 0
        keys = ["eval_tasks"] if only_scores else [self._training_key, "eval_tasks"]
        return [key for key in keys if getattr(environment, key)]

    @property
    def needs_sampler(self) -> bool:
        """A model behind an API needs none, and nor does a run of demonstrations alone."""
        keys = {key for environment in self.environments for key in self.sources_of(environment)}
        return not self.eval.api and keys != {"demonstrations"}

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
