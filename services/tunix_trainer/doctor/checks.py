"""The trainer's half of `tunixctl doctor`. It uses the run's own mesh, programs and checkpoints.

With several hosts, each runs all of it, in the same order and on host 0's inputs.
"""

import asyncio
import json
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from tunix_common.config import RunConfig
from tunix_common.doctor import trial
from tunix_common.doctor.findings import REPORT_IT, CheckJournal, Finding
from tunix_common.errors import InputError
from tunix_common.models.compiles import keep_compilations
from tunix_common.models.config import read_model_config
from tunix_common.models.hub import model_folder
from tunix_common.models.placement import Placement, trainer_placement
from tunix_common.models.tensors import StoredTensors
from tunix_common.protos.broker_pb2 import MicroBatch
from tunix_trainer.doctor import checkpoint, scoring
from tunix_trainer.doctor.attention import check_attention
from tunix_trainer.flops import peak_flops, trained_token_flops
from tunix_trainer.hosts.joining import join_devices
from tunix_trainer.learning.batches import bucket_ladder
from tunix_trainer.learning.learner import Learner
from tunix_trainer.weights.share import HostShare

_TIMED_MICRO_BATCHES = 2
_DEVICES_CURE = (
    "Check that the driver suits this version of JAX, that nothing else has the devices open, and "
    "that all of train.hosts were started and can reach network.trainer."
)
_SAMPLER_CURES = {
    "short": "Check that the engine implements this model, and that nothing in sampler.options "
    "changes logprobs. If the gap is only rounding, raise sampler.join_tolerance.",
    "long": "If the short prompt passed, the engine has the model's rotary scaling or its window "
    "wrong. Use another sampler.engine, and please report it.",
}


@dataclass(frozen=True)
class Orders:
    """What the doctor tells the trainer's process, as JSON."""

    platform: str | None
    """Where it must find itself: on `tpu` or `cuda`. None if anywhere will do."""
    sampler_bytes: int | None
    """What a sampler that shares the devices would take of each."""
    scratch: str
    """The folder for the checkpoint."""
    replies: list[Any]
    """The fields of each `trial.Reply`. There are none for a version that the sampler did not reach."""
    tolerances: dict[str, float]
    """The largest gap between a sampler's logprobs and the trainer's, by precision."""


class TrainerChecks:
    """Runs each check unless one that it needs has failed, and writes the findings to the journal."""

    def __init__(self, config: RunConfig, host: int, orders: Orders, journal: CheckJournal) -> None:
        rollout = config.rollout.model_copy(update={"temperature": trial.TEMPERATURE})
        self._config = config.model_copy(update={"rollout": rollout})
        self._host, self._orders, self._journal = host, orders, journal
        self._folder = model_folder(config.model, weights=True)
        self._model = read_model_config(self._folder)
        longest = config.rollout.max_episode_tokens
        self._prompts = trial.prompts(self._folder, self._model.vocabulary, longest)
        self._placement: Placement
        self._learner: Learner

    def run(self) -> None:
        journal = self._journal
        if not journal.run("devices", self.open_devices, _DEVICES_CURE):
            return
        journal.run("attention", self.attention)
        if journal.run("trainer", self.start):
            # The first two need the weights as they were loaded, and the last a state after a step.
            journal.run("sampler", self.sampler)
            journal.run("update", self.update)
            journal.run("step", self.step)
            journal.run("checkpoint", self.checkpoint, checkpoint.CURE)

    def open_devices(self) -> Iterator[Finding]:
        keep_compilations()
        join_devices(self._config, self._host)
        placement = self._placement = trainer_placement(self._config, self._model, jax.devices())
        platform = "tpu" if placement.on_tpu else "cuda" if placement.on_gpu else "cpu"
        if self._orders.platform not in (None, platform):
            raise InputError(
                f"JAX computes on `{platform}`, not on `{self._orders.platform}`. {_DEVICES_CURE}"
            )
        count, memory = jax.device_count(), placement.memory_bytes
        mesh = ", ".join(f"{axis} {size}" for axis, size in placement.shape.in_use().items())
        yield Finding(
            "devices",
            "note",
            f"the trainer has {count} x {jax.devices()[0].device_kind}"
            + (f" of {memory / 2**30:.1f} GiB" if memory else "")
            + f", as {mesh}, in {placement.dtype.name}",
        )
        # Each device has one of the numbers from 1 up, and all must learn their sum.
        numbers = np.arange(1, count + 1, dtype=np.int32)
        spread = placement.sharding(placement.mesh.axis_names)
        own = jax.make_array_from_callback(numbers.shape, spread, numbers.__getitem__)
        sums = jax.jit(jnp.sum, out_shardings=placement.replicated)(own).addressable_shards
        wrong = sum(int(shard.data) != numbers.sum() for shard in sums)
        yield Finding.measured(
            "devices", "wrong results of a sum over the mesh", wrong, 0, REPORT_IT
        )
        self._orders = Orders(**_from_host_0(asdict(self._orders)))

    def attention(self) -> Iterator[Finding]:
        longest = bucket_ladder(self._config, self._placement.rows)[-1]
        return check_attention(self._model, self._placement, longest.length)

    def start(self) -> Iterator[Finding]:
        began = time.monotonic()
        self._learner = Learner(self._config, self._model, sampler_bytes=self._orders.sampler_bytes)
        compiled = time.monotonic()
        self._learner.start_from(StoredTensors(self._folder, self._model))
        lengths = ", ".join(str(bucket.length) for bucket in self._learner.buckets)
        yield Finding(
            "trainer",
            "ok",
            f"compiled for rows of {lengths} in {compiled - began:.0f} s, and loaded the model in "
            f"{time.monotonic() - compiled:.0f} s",
        )

    def sampler(self) -> Iterator[Finding]:
        for name, message in self._replies_at(version=0).items():
            what = f"logprob gap from the trainer, after {len(self._prompts[name]):,} tokens"
            gap = scoring.logprob_gap(self._learner, message)
            yield Finding.measured("sampler", what, gap, self._tolerance, _SAMPLER_CURES[name])

    def update(self) -> Iterator[Finding]:
        """The engine follows an update, and the trainer would have published that very update."""
        config, learner, messages = self._config, self._learner, self._replies_at(version=1)
        stale = {name: scoring.logprob_gap(learner, message) for name, message in messages.items()}
        update = trial.Update(self._folder, self._model, config.train.lora, self._placement.dtype)
        scoring.take_update(learner, self._model, update, lora=config.train.lora is not None)
        for name, message in messages.items():
            # However little the update changes, the replies must be much nearer to the new weights.
            limit = min(self._tolerance, stale[name] / 2)
            what = f"logprob gap at the new weights, after {len(self._prompts[name]):,} tokens"
            cure = (
                f"At the old weights the gap is {stale[name]:.2g}. If the sampler's check passed, "
                "the engine does not take updates rightly. Use another sampler.engine, and please "
                "report it."
            )
            yield Finding.measured(
                "update", what, scoring.logprob_gap(learner, message), limit, cure
            )
        right = asyncio.run(scoring.check_pieces(HostShare(config, self._model), learner, update))
        what = f"wrong pieces among the {len(right):,} that this host publishes"
        yield Finding.measured("update", what, right.count(False), 0, REPORT_IT)

    def step(self) -> Iterator[Finding]:
        """Times the costliest row, as `tunixctl plan` does: one episode, with every token trained."""
        learner, bucket = self._learner, self._learner.buckets[-1]
        tokens = np.resize(self._prompts["long"], bucket.length)
        # No token is likelier than this, so no ratio is clipped, and each target has a gradient.
        episode = trial.Reply("long", 0, tokens[1:].tolist(), [0.0] * (len(tokens) - 1))
        message = scoring.micro_batch(self._config, learner, tokens[:1], [episode])
        learner.accumulate(message).wait()
        began = time.monotonic()
        [learner.accumulate(message) for _ in range(_TIMED_MICRO_BATCHES)][-1].wait()
        summed = time.monotonic()
        norm = learner.apply(bucket.rows * bucket.length * (1 + _TIMED_MICRO_BATCHES))["grad_norm"]
        applied, seconds = time.monotonic(), (summed - began) / _TIMED_MICRO_BATCHES

        text = f"the gradient's norm: {norm:.3g} (must be finite, and above 0)"
        cure = (
            f"Check the model's weights and any `train.loss` of your own. Failing that: {REPORT_IT}"
        )
        yield (
            Finding("step", "ok", text)
            if 0 < norm < math.inf
            else Finding("step", "FAIL", text, cure)
        )
        rate = bucket.rows * bucket.length / seconds
        text = (
            f"a micro-batch of {bucket.rows} x {bucket.length:,} tokens takes {seconds:.3g} s, "
            f"and the optimizer {applied - summed:.2g} s"
        )
        yield Finding("step", "note", text)
        flops = rate * trained_token_flops(self._model, self._config.train)
        text = f"that is {rate:,.0f} tokens/s and {flops / 1e12:.3g} TFLOP/s, "
        if peak := peak_flops():
            text += f"or an MFU of {flops / peak:.1%} at the devices' peak of {peak / 1e12:,.0f}"
        else:
            text += "on devices with no known peak"
        yield Finding("step", "note", text)
        yield from self._memory()
        chip = self._placement.chip
        self._journal.keep(seconds=seconds, chip=chip and chip.name, devices=jax.device_count())

    def checkpoint(self) -> Iterator[Finding]:
        return checkpoint.check_checkpoint(self._learner, self._orders.scratch)

    @property
    def _tolerance(self) -> float:
        usual = self._orders.tolerances[self._placement.dtype.name]
        return self._config.sampler.join_tolerance or usual

    def _replies_at(self, version: int) -> dict[str, MicroBatch]:
        """By the name of their prompt."""
        replies = [trial.Reply(*fields) for fields in self._orders.replies]
        return {
            name: scoring.micro_batch(self._config, self._learner, prompt, own)
            for name, prompt in self._prompts.items()
            if (own := [r for r in replies if (r.prompt, r.version) == (name, version)])
        }

    def _memory(self) -> Iterator[Finding]:
        counts = [device.memory_stats() or {} for device in jax.local_devices()]
        if most := max(count.get("peak_bytes_in_use", 0) for count in counts):
            yield Finding("step", "note", f"a device has held at most {most / 2**30:.1f} GiB")


def _from_host_0(value: Any) -> Any:
    if jax.process_count() == 1:
        return value
    text = np.frombuffer(json.dumps(value).encode(), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(text))))
    text = multihost_utils.broadcast_one_to_all(np.resize(text, size).astype(np.int32))
    return json.loads(text.astype(np.uint8).tobytes())
