"""The trainer's programs, and the shape and sharding of all that they take.

They hold no array, so `tunixctl plan` compiles these same programs for a TPU that is not there.
The trained parameters and the optimizer are float32, whatever the precision of the computation.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, ShapeDtypeStruct
from jax.stages import Lowered

from tunix_common.algorithms.registry import algorithm_of
from tunix_common.config import RunConfig
from tunix_common.models.config import ModelConfig
from tunix_common.models.decoder import Decoder, Params, bind, shapes_of
from tunix_common.models.parameters import is_transposed
from tunix_common.models.placement import Placement, device_bytes, shardings_of
from tunix_common.models.tensors import transpose_layers
from tunix_common.protos.broker_pb2 import Bucket
from tunix_trainer.attention.backends import plain_attention
from tunix_trainer.learning.batches import Batch, bucket_ladder
from tunix_trainer.learning.expert_load import EXPERT_LOAD, count_load
from tunix_trainer.learning.forward import TargetScores, placed_batch, target_logprobs
from tunix_trainer.learning.lora import adapted_decoder, trained_shapes
from tunix_trainer.learning.loss import loss_inputs, summed_loss
from tunix_trainer.learning.optimizer import Optimizer
from tunix_trainer.learning.remat import Fitted, Kept, RematPolicy

PROBE_TOKENS = 32
# Sets the algorithm's own parameters apart from the policy's, in the state and in checkpoints.
_OWN = "algorithm."


class State(NamedTuple):
    """What a step changes, and so what a checkpoint holds."""

    params: Params
    optimizer: Any


class TrainPrograms:
    """Each method lowers one program, and its docstring says what that takes and returns."""

    def __init__(
        self,
        config: RunConfig,
        model: ModelConfig,
        placement: Placement,
        sampler_bytes: int | None = None,
    ) -> None:
        """`sampler_bytes` is what a sampler on the same devices takes of each."""
        self._config = config
        self._placement = placement
        self._decoder = adapted_decoder(model, config.train.lora)
        self._start = Decoder(model)
        self.optimizer = Optimizer(config.train)
        self.buckets = bucket_ladder(config, placement.rows)
        self.algorithm = algorithm_of(config.train)
        self.own_parameters = {_OWN + n: a for n, a in self.algorithm.own_parameters().items()}
        """The first values of what the algorithm trains beside the policy."""
        params = trained_shapes(self._decoder) | jax.eval_shape(lambda: self.own_parameters)
        self.state: Any = placement.place(
            State(params, jax.eval_shape(self.optimizer.init, params))
        )
        self.policy: dict[str, Any] = {
            n: s for n, s in self.state.params.items() if n not in self.own_parameters
        }
        """The trained parameters that samplers are sent."""
        keeps_start = config.train.lora or self.algorithm.needs_reference
        frozen = shapes_of(self._start) if keeps_start else {}
        self.frozen: dict[str, ShapeDtypeStruct] = placement.place(frozen, placement.dtype)
        """The starting model's parameters that the loss reads and no step changes."""
        gradient = device_bytes(self.state.params)
        snapshot = device_bytes(placement.place(self.policy, placement.dtype))
        # One snapshot may still be on its way to the host when the next is taken. A sampler on the
        # same devices needs none.
        for_samplers = 2 * snapshot if sampler_bytes is None else sampler_bytes
        held = device_bytes((self.state, self.frozen)) + gradient + for_samplers
        self.remat = RematPolicy(config.train.remat, model, placement, held, gradient)

    def batch(self, bucket: Bucket) -> Batch:
        return placed_batch(bucket, self.algorithm.columns, self._placement)

    def accumulate(self, bucket: Bucket, keep: Kept | None = None) -> Lowered:
        """(params, frozen, gradient sum, batch) -> (gradient sum, the metrics' sums)

        By default it keeps the activations that `remat` chooses.
        """
        keep = self.remat.choose(bucket.length) if keep is None else keep
        params = self.state.params
        outputs = (shardings_of(params), self._placement.replicated)
        program = jax.jit(
            self._with_gradient, static_argnums=4, donate_argnums=2, out_shardings=outputs
        )
        with self._placement.exact():
            return self._placement.lower(
                program, params, self.frozen, params, self.batch(bucket), keep
            )

    def fitted(self, bucket: Bucket) -> Fitted:
        """`accumulate`, made to keep less if the compiler finds that it does not fit."""
        return self.remat.fitted(bucket.length, functools.partial(self.accumulate, bucket))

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
        """params -> a copy of the policy's, in the samplers' precision and Hugging Face's orientation"""
        placement = self._placement

        def copy(params: Params) -> Params:
            policy = transpose_layers({name: params[name] for name in self.policy})
            return {name: jnp.array(array, placement.dtype) for name, array in policy.items()}

        outputs = {
            name: (placement.transposed(shape) if is_transposed(name) else shape).sharding
            for name, shape in self.policy.items()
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

    def _logprobs(self, model: Decoder, batch: Batch, keep: Kept) -> TargetScores:
        temperature = self._config.rollout.temperature
        return target_logprobs(model, batch, temperature, self._placement, keep)

    def _with_gradient(
        self, params: Params, frozen: Params, total: Params, batch: Batch, keep: Kept
    ) -> tuple[Params, dict[str, Array]]:
        algorithm, reference = self.algorithm, None
        if algorithm.needs_reference:
            reference = self._logprobs(bind(self._start, frozen), batch, keep).logprobs
        environments = [environment.name for environment in self._config.environments]

        def loss(params: Params) -> tuple[Array, dict[str, Array]]:
            logprobs, entropy, routes = self._logprobs(self._model(frozen | params), batch, keep)
            own = {name.removeprefix(_OWN): params[name] for name in self.own_parameters}
            inputs = loss_inputs(batch, logprobs, entropy, reference, own)
            value, sums = summed_loss(algorithm, inputs, environments)
            if routes is not None and (experts := self._decoder.config.experts):
                sums[EXPERT_LOAD] = count_load(routes, batch, experts.count)
            return value, sums

        gradient, sums = jax.grad(loss, has_aux=True)(params)
        return optax.tree.add(total, gradient), sums

    def _updated(
        self, state: State, total: Params, denominator: Array, rate: Array
    ) -> tuple[State, Array]:
        params, moments, norm = self.optimizer.step(*state, total, rate, denominator)
        return State(params, moments), norm
