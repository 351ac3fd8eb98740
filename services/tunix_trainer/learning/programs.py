"""The trainer's programs, and the shape and sharding of all that they take.

They hold no array, so `tunixctl plan` compiles these same programs for a TPU that is not there.
The trained parameters and the optimizer are float32, whatever the precision of the computation.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, ShapeDtypeStruct
from jax.stages import Lowered

from tunix_common.config import RunConfig
from tunix_common.models.config import ModelConfig
from tunix_common.models.decoder import Decoder, Params, bind, shapes_of
from tunix_common.models.placement import ROWS, Placement, shardings_of
from tunix_common.models.tensors import transpose_layers
from tunix_common.protos.broker_pb2 import Bucket
from tunix_trainer.attention.backends import plain_attention
from tunix_trainer.learning.batches import Batch, bucket_ladder, empty_batch
from tunix_trainer.learning.forward import target_logprobs
from tunix_trainer.learning.lora import adapted_decoder, trained_shapes
from tunix_trainer.learning.loss import policy_loss, sums_by_environment
from tunix_trainer.learning.optimizer import Optimizer

PROBE_TOKENS = 32


class State(NamedTuple):
    """What a step changes, and so what a checkpoint holds."""

    params: Params
    optimizer: Any


class TrainPrograms:
    def __init__(self, config: RunConfig, model: ModelConfig, placement: Placement) -> None:
        self._config = config
        self._placement = placement
        self._decoder = adapted_decoder(model, config.train.lora)
        self._start = Decoder(model)
        self.optimizer = Optimizer(config.train)
        self._remat = placement.on_tpu if config.train.remat is None else config.train.remat
        self.buckets = bucket_ladder(config, placement.rows)
        params = trained_shapes(self._decoder)
        self.state: Any = placement.place(
            State(params, jax.eval_shape(self.optimizer.init, params))
        )
        frozen = shapes_of(self._start) if config.train.lora or config.train.kl else {}
        self.frozen: dict[str, ShapeDtypeStruct] = placement.place(frozen, placement.dtype)
        """The starting model's parameters that the loss reads and no step changes."""

    def batch(self, bucket: Bucket) -> Batch:
        def placed(array: Any) -> ShapeDtypeStruct:
            sharding = self._placement.sharding(*[ROWS][: array.ndim])
            return ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

        return Batch(*map(placed, empty_batch(bucket)))

    def accumulate(self, bucket: Bucket) -> Lowered:
        """(params, frozen, gradient sum, batch) -> (gradient sum, the metrics' sums)"""
        params = self.state.params
        outputs = (shardings_of(params), self._placement.replicated)
        program = jax.jit(self._with_gradient, donate_argnums=2, out_shardings=outputs)
        with self._placement.exact():
            return program.lower(params, self.frozen, params, self.batch(bucket))

    def update(self) -> Lowered:
        """(state, gradient sum, denominator, rate) -> (state, the gradient's norm)"""
        replicated = self._placement.replicated
        outputs = (shardings_of(self.state), replicated)
        program = jax.jit(self._updated, donate_argnums=0, out_shardings=outputs)
        scalar = ShapeDtypeStruct((), jnp.float32, sharding=replicated)
        return program.lower(self.state, self.state.params, scalar, scalar)

    def new_optimizer(self) -> Lowered:
        """params -> the optimizer's first state"""
        program = jax.jit(self.optimizer.init, out_shardings=shardings_of(self.state.optimizer))
        return program.lower(self.state.params)

    def zeros(self) -> Lowered:
        """() -> an empty gradient sum"""
        params = self.state.params
        program = jax.jit(lambda: optax.tree.zeros_like(params), out_shardings=shardings_of(params))
        return program.lower()

    def clear(self) -> Lowered:
        """gradient sum -> zeros in its place. As a part of `update`, this would cost a copy."""
        params = self.state.params
        return jax.jit(
            optax.tree.zeros_like,
            donate_argnums=0,
            keep_unused=True,
            out_shardings=shardings_of(params),
        ).lower(params)

    def snapshot(self) -> Lowered:
        """params -> a copy in the samplers' precision and Hugging Face's orientation"""
        placement = self._placement

        def copy(params: Params) -> Params:
            return {n: jnp.array(p, placement.dtype) for n, p in transpose_layers(params).items()}

        outputs = {
            name: (placement.transposed(shape) if shape.ndim == 3 else shape).sharding
            for name, shape in self.state.params.items()
        }
        return jax.jit(copy, out_shardings=outputs).lower(self.state.params)

    def probe(self) -> Lowered:
        """(params, frozen, tokens) -> the logits after every eighth token, in one plain sequence"""
        placement = self._placement

        def logits(params: Params, frozen: Params, tokens: Array) -> Array:
            model, positions = self._model(frozen | params), jnp.arange(PROBE_TOKENS)[None]
            ends = jnp.full_like(positions, PROBE_TOKENS)
            attend = plain_attention(ends, positions, model.config.attention_cap)
            hidden = model(tokens[None], positions, attend, dtype=placement.dtype)
            return model.logits(hidden[0, 7::8])

        tokens = ShapeDtypeStruct((PROBE_TOKENS,), jnp.int32, sharding=placement.replicated)
        with placement.exact():
            program = jax.jit(logits, out_shardings=placement.replicated)
            return program.lower(self.state.params, self.frozen, tokens)

    def _model(self, params: Params) -> Decoder:
        return bind(self._decoder, params)

    def _logprobs(self, model: Decoder, batch: Batch) -> tuple[Array, Array]:
        temperature = self._config.rollout.temperature
        return target_logprobs(model, batch, temperature, self._placement, self._remat)

    def _with_gradient(
        self, params: Params, frozen: Params, total: Params, batch: Batch
    ) -> tuple[Params, dict[str, Array]]:
        train = self._config.train
        reference = self._logprobs(bind(self._start, frozen), batch)[0] if train.kl else None

        def loss(params: Params) -> tuple[Array, dict[str, Array]]:
            logprobs, entropy = self._logprobs(self._model(frozen | params), batch)
            value, sums = policy_loss(logprobs, entropy, batch, train, reference)
            if len(names := [environment.name for environment in self._config.environments]) > 1:
                sums |= sums_by_environment(logprobs, entropy, batch, names)
            return value, sums

        gradient, sums = jax.grad(loss, has_aux=True)(params)
        return optax.tree.add(total, gradient), sums

    def _updated(
        self, state: State, total: Params, denominator: Array, rate: Array
    ) -> tuple[State, Array]:
        params, moments, norm = self.optimizer.step(*state, total, rate, denominator)
        return State(params, moments), norm
