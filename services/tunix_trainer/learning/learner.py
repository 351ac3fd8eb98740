"""Holds the weights and the optimizer, sums gradients as micro-batches arrive, and applies steps.

Everything is compiled when it is built, so nothing compiles while it trains.
"""

import functools
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.stages import Compiled, Lowered

from tunix_common.config import RunConfig
from tunix_common.config.lora import LoraConfig
from tunix_common.models.config import ModelConfig
from tunix_common.models.decoder import Params
from tunix_common.models.placement import shardings_of, trainer_placement
from tunix_common.models.tensors import StoredTensors
from tunix_common.protos.broker_pb2 import MicroBatch
from tunix_common.protos.hosts_pb2 import HostShare
from tunix_trainer.learning.batches import split_among_hosts, to_batch
from tunix_trainer.learning.critic import CRITIC, with_prefix
from tunix_trainer.learning.expert_load import (
    EXPERT_LOAD,
    ROUTER_REPLAY,
    load_metrics,
    replay_metrics,
)
from tunix_trainer.learning.forward import row_costs
from tunix_trainer.learning.lora import new_adapter
from tunix_trainer.learning.programs import Rates, State, TrainPrograms
from tunix_trainer.learning.remat import Fitted

__all__ = ["Launched", "Learner", "State"]

# Each holds a compiler's memory, which for a large model is gigabytes.
_COMPILE_THREADS = 2


class Launched(NamedTuple):
    """Work that the devices have been given, and may not have finished."""

    at: float
    """When they were given it, by `time.time`."""
    wait: Callable[[], object]
    """Returns once it is done, or raises its error."""


class Learner:
    """The trainer's state on its devices. A step is some calls of `accumulate`, and then `apply`."""

    def __init__(
        self,
        config: RunConfig,
        model: ModelConfig,
        devices: Sequence[Any] | None = None,
        sampler_bytes: int | None = None,
    ) -> None:
        """By default it takes all the devices of all the trainer's hosts.

        If a sampler shares them, `sampler_bytes` is what to leave for it on each.
        """
        self._config = config
        self.placement = trainer_placement(config, model, devices or jax.devices())
        self._programs = programs = TrainPrograms(config, model, self.placement, sampler_bytes)
        self.buckets, self.row_costs = programs.buckets, row_costs(model, self.placement)
        self.shapes = programs.state
        self.rows = self.placement.local_rows
        """The rows of each micro-batch that this host's devices compute."""

        self._batches = {bucket.length: programs.batch(bucket) for bucket in self.buckets}
        steps = [functools.partial(programs.fitted, bucket) for bucket in self.buckets]
        *compiled, self._update, self._clear, self._copy, self._probe, zeros = compile_programs(
            *steps,
            programs.update,
            programs.clear,
            programs.snapshot,
            programs.probe,
            programs.zeros,
        )
        self._accumulate = dict(zip(self._batches, compiled, strict=True))

        self.state: State
        self.version = 0
        self._frozen: Params = {}
        self._gradient: Params = zeros()
        # The metrics of the step's micro-batches. Reading one would wait for the devices.
        self._metrics: list[dict[str, jax.Array]] = []

    def start_from(self, tensors: StoredTensors) -> None:
        """Begins a new run, from the model's own weights."""
        self._frozen = load_params(tensors, self._programs.frozen)
        programs, own = self._programs, self._programs.own_parameters
        params = self._first_values(tensors, programs.policy, self._config.train.lora)
        if critic := programs.critic:
            body = self._first_values(tensors, self.placement.place(critic.body), critic.lora)
            params |= with_prefix(CRITIC, body)
            own = own | with_prefix(CRITIC, critic.head)
        for name, values in own.items():
            params[name] = _spread(values, self.shapes.params[name].sharding)
        self.state = State(params, programs.new_optimizer().compile()(params))

    def _first_values(
        self, tensors: StoredTensors, shapes: Mapping[str, Any], lora: LoraConfig | None
    ) -> Params:
        if lora is None:
            return load_params(tensors, shapes)
        return jax.tree.map(_spread, new_adapter(shapes, self._config.seed), shardings_of(shapes))

    def load_frozen(self, tensors: StoredTensors) -> None:
        """Loads what no checkpoint holds. A learner that is given a restored `state` needs this."""
        self._frozen = load_params(tensors, self._programs.frozen)

    def accumulate(self, message: MicroBatch) -> Launched:
        """Has the devices add the micro-batch's gradient to the step's sum, and does not wait.

        So the next micro-batch can be prepared and queued while they compute this one.
        """
        (share,) = split_among_hosts(message, self._programs.algorithm.columns, [self.rows])
        return self.accumulate_share(share)

    def accumulate_share(self, share: HostShare) -> Launched:
        """Like `accumulate`, for a host that is given only its own rows."""
        length = share.rows.bucket.length
        on_host = to_batch(share.rows, self._programs.algorithm.columns, self._programs.routes)
        on_host = on_host._replace(source_count=np.array(share.source_count, np.int32))
        batch = jax.tree.map(_join_shares, on_host, self._batches[length])
        at, constants = time.time(), self._programs.constants(self._frozen, self.state)
        self._gradient, metrics = self._accumulate[length](
            self.state.params, constants, self._gradient, batch
        )
        self._metrics.append(metrics)
        return Launched(at, lambda: jax.block_until_ready(metrics))

    def metric_sums(self) -> Counter[str]:
        """Each metric's sum over the step's micro-batches so far. It waits until they are done."""
        sums: Counter[str] = Counter()
        for metrics in jax.device_get(self._metrics):
            sums.update({name: float(value) for name, value in metrics.items() if value.ndim == 0})
        return sums

    def _expert_metrics(self) -> dict[str, float]:
        found: dict[str, float] = {}
        for key, summarize in [(EXPERT_LOAD, load_metrics), (ROUTER_REPLAY, replay_metrics)]:
            if counts := [metrics[key] for metrics in self._metrics if key in metrics]:
                found |= summarize(np.sum(jax.device_get(counts), axis=0))
        return found

    def drop_partial_step(self) -> None:
        if self._metrics:
            self._gradient = self._clear(self._gradient)
            self._metrics.clear()

    def apply(self, denominator: float) -> dict[str, float]:
        """Takes the step and returns its metrics. A gradient that is not finite changes nothing."""
        optimizer = self._programs.optimizer
        rates = Rates(optimizer.learning_rate(self.version + 1), optimizer.critic_learning_rate)
        self.state, norms = self._update(
            self.state, self._gradient, np.float32(denominator), jax.tree.map(np.float32, rates)
        )
        self._gradient = self._clear(self._gradient)
        self.version += 1
        sums, of_experts = self.metric_sums(), self._expert_metrics()
        self._metrics.clear()
        metrics = {name: float(norm) for name, norm in norms.items()}
        metrics["skipped_updates"] = float(not np.isfinite(list(metrics.values())).all())
        metrics |= {"loss": sums.pop("loss", 0) / denominator, "learning_rate": rates.policy}
        if self._programs.critic:
            metrics["value_loss"] = sums.pop("value_loss", 0) / denominator
        return metrics | _means(sums) | of_experts

    def snapshot(self) -> Params:
        """A copy of the policy's trained parameters that later steps leave alone.

        It is in the samplers' precision and in Hugging Face's orientation.
        """
        return dict(self._copy(self.state.params))

    def policy(self) -> Params:
        """All of the policy's parameters, frozen ones too. They are valid until the next `apply`."""
        return self._frozen | {name: self.state.params[name] for name in self._programs.policy}

    def probe(self, tokens: np.ndarray) -> np.ndarray:
        """The logits after every eighth of `PROBE_TOKENS` tokens, for checking an engine against."""
        everywhere = _spread(tokens.astype(np.int32), self.placement.replicated)
        return np.asarray(self._probe(self.state.params, self._frozen, everywhere))


def compile_programs(*programs: Callable[[], Lowered | Fitted]) -> list[Compiled]:
    """XLA compiles each in a thread, while Python traces the next."""
    with ThreadPoolExecutor(_COMPILE_THREADS) as threads:
        jobs = [threads.submit(copy_context().run, lower().compile) for lower in programs]
        return [job.result() for job in jobs]


def load_params(tensors: StoredTensors, shapes: Mapping[str, jax.ShapeDtypeStruct]) -> Params:
    """Each host reads only its own devices' shards, and holds one parameter's at a time."""

    def load(name: str, shape: jax.ShapeDtypeStruct) -> jax.Array:
        def read(index: Any) -> np.ndarray:
            return tensors.shard(name, index).astype(shape.dtype, copy=False)

        return jax.make_array_from_callback(shape.shape, shape.sharding, read).block_until_ready()

    return {name: load(name, shape) for name, shape in shapes.items()}


def _means(sums: Counter[str]) -> dict[str, float]:
    """Divides each sum by the count of targets that has the same prefix, if there were any."""
    means = {}
    for name, total in sums.items():
        prefix, slash, metric = name.rpartition("/")
        targets = sums.get(f"{prefix}{slash}targets", sums["targets"])
        if metric != "targets" and targets:
            means[name] = total / targets
    return means


def _join_shares(rows: np.ndarray, whole: jax.ShapeDtypeStruct) -> jax.Array:
    """Each host has only the rows of its own devices."""
    return jax.make_array_from_process_local_data(whole.sharding, rows, whole.shape)


def _spread(array: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    """Every host has the whole array, and gives its own devices their parts."""
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])
