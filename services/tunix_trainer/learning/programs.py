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
from tunix_common.models.routes import replayed_routes
from tunix_common.models.tensors import transpose_layers
from tunix_common.protos.broker_pb2 import Bucket
from tunix_trainer.attention.backends import plain_attention
from tunix_trainer.learning.batches import Batch, bucket_ladder
from tunix_trainer.learning.critic import CRITIC, Critic, under_prefix, with_prefix
from tunix_trainer.learning.expert_load import (
    EXPERT_LOAD,
    ROUTER_REPLAY,
    count_load,
    count_replayed,
)
from tunix_trainer.learning.forward import TargetScores, given_routes, placed_batch, target_logprobs
from tunix_trainer.learning.lora import adapted_decoder, trained_shapes
from tunix_trainer.learning.loss import loss_inputs, summed_critic_loss, summed_loss
from tunix_trainer.learning.optimizer import Optimizer
from tunix_trainer.learning.remat import Fitted, Kept, RematPolicy

PROBE_TOKENS = 32
# Sets the algorithm's own parameters apart from the policy's, in the state and in checkpoints.
_OWN = "algorithm."
# The critic as it was before its last update, which `train.value_clip` compares it with.
_OLD_CRITIC = "old_critic."


class State(NamedTuple):
    """What a step changes, and so what a checkpoint holds."""

    params: Params
    optimizer: Any
    """Adam's moments. With a critic, a dict of the policy's, the critic's, and the `old` critic."""


class Rates(NamedTuple):
    """A step's learning rates."""

    policy: Any
    critic: Any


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
        self.routes = replayed_routes(config, model)
        self.own_parameters = {_OWN + n: a for n, a in self.algorithm.own_parameters().items()}
        """The first values of what the algorithm trains beside the policy."""
        train, policy = config.train, trained_shapes(self._decoder)
        params = policy | jax.eval_shape(lambda: self.own_parameters)
        self.critic = Critic(model, train.critic_adapter, placement) if train.has_critic else None
        if critic := self.critic:
            params |= with_prefix(CRITIC, critic.body | jax.eval_shape(lambda: critic.head))
        self.state: Any = placement.place(
            State(params, jax.eval_shape(self._new_optimizer, params))
        )
        self.policy: dict[str, Any] = {name: self.state.params[name] for name in sorted(policy)}
        """The trained parameters that samplers are sent."""
        keeps_start = train.lora or train.critic_adapter or self.algorithm.needs_reference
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

    def constants(self, frozen: dict[str, Any], state: State) -> dict[str, Any]:
        """What a micro-batch reads and gives no gradient: `frozen`, and the old critic if it is kept."""
        return frozen | state.optimizer.get("old", {}) if self.critic else frozen

    def batch(self, bucket: Bucket) -> Batch:
        return placed_batch(bucket, self.algorithm.columns, self._placement, self.routes)

    def accumulate(self, bucket: Bucket, keep: Kept | None = None) -> Lowered:
        """(params, constants, gradient sum, batch) -> (gradient sum, the metrics' sums)

        By default it keeps the activations that `remat` chooses.
        """
        keep = self.remat.choose(bucket.length) if keep is None else keep
        params = self.state.params
        outputs = (shardings_of(params), self._placement.replicated)
        program = jax.jit(
            self._with_gradient, static_argnums=4, donate_argnums=2, out_shardings=outputs
        )
        constants = self.constants(self.frozen, self.state)
        with self._placement.exact():
            return self._placement.lower(
                program, params, constants, params, self.batch(bucket), keep
            )

    def fitted(self, bucket: Bucket) -> Fitted:
        """`accumulate`, made to keep less if the compiler finds that it does not fit."""
        return self.remat.fitted(bucket.length, functools.partial(self.accumulate, bucket))

    def update(self) -> Lowered:
        """(state, gradient sum, denominator, rates) -> (state, each gradient's norm)"""
        replicated = self._placement.replicated
        outputs = (shardings_of(self.state), replicated)
        program = jax.jit(self._updated, donate_argnums=0, out_shardings=outputs)
        scalar = ShapeDtypeStruct((), jnp.float32, sharding=replicated)
        return program.lower(self.state, self.state.params, scalar, Rates(scalar, scalar))

    def new_optimizer(self) -> Lowered:
        """params -> the optimizer's first state"""
        program = jax.jit(self._new_optimizer, out_shardings=shardings_of(self.state.optimizer))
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
        temperature, bonus = self._config.rollout.temperature, self._config.train.entropy_bonus
        return target_logprobs(
            model, batch, temperature, self._placement, keep, entropy_gradient=bonus > 0
        )

    def _with_gradient(
        self, params: Params, constants: Params, total: Params, batch: Batch, keep: Kept
    ) -> tuple[Params, dict[str, Array]]:
        algorithm, reference, values = self.algorithm, None, None
        (params, critic), (total, critic_total) = _split(params), _split(total)
        # The routes are the policy's. The critic and the starting model follow their own routers.
        routes, batch = batch.routes, batch._replace(routes=None)
        critic_sums: dict[str, Array] = {}
        if self.critic:
            gradient, (values, critic_sums) = self._critic_gradient(critic, constants, batch, keep)
            # The policy's pass waits for the critic's, so only one's activations exist at a time.
            critic_total, values, batch = jax.lax.optimization_barrier(
                (optax.tree.add(critic_total, gradient), values, batch)
            )
        if algorithm.needs_reference:
            reference = self._logprobs(bind(self._start, constants), batch, keep).logprobs
        environments = [environment.name for environment in self._config.environments]
        batch, config = batch._replace(routes=routes), self._decoder.config

        def loss(params: Params) -> tuple[Array, dict[str, Array]]:
            logprobs, entropy, chosen = self._logprobs(self._model(constants | params), batch, keep)
            own = under_prefix(_OWN, params)
            inputs = loss_inputs(batch, logprobs, entropy, reference, own, values)
            value, sums = summed_loss(algorithm, inputs, environments)
            if chosen is not None and config.experts:
                sums[EXPERT_LOAD] = count_load(chosen, batch, config.experts.count)
                if (given := given_routes(batch, config)) is not None:
                    sums[ROUTER_REPLAY] = count_replayed(chosen, given, batch)
            return value, sums

        gradient, sums = jax.grad(loss, has_aux=True)(params)
        return optax.tree.add(total, gradient) | critic_total, sums | critic_sums

    def _critic_gradient(
        self, params: Params, constants: Params, batch: Batch, keep: Kept
    ) -> tuple[Params, tuple[Array, dict[str, Array]]]:
        """Returns it with the values and the metrics' sums."""
        critic, old = self.critic, under_prefix(_OLD_CRITIC, constants)
        assert critic is not None
        old_values = critic.values(old, constants, batch, keep) if old else None

        def loss(params: Params) -> tuple[Array, tuple[Array, dict[str, Array]]]:
            values = critic.values(under_prefix(CRITIC, params), constants, batch, keep)
            total, sums = summed_critic_loss(self.algorithm, batch, values, old_values)
            return total, (values, sums)

        return jax.grad(loss, has_aux=True)(params)

    def _new_optimizer(self, params: Params) -> Any:
        policy, critic = _split(params)
        if not critic:
            return self.optimizer.init(policy)
        moments = {"policy": self.optimizer.init(policy), "critic": self.optimizer.init(critic)}
        return moments | self._as_old(critic)

    def _as_old(self, critic: Params) -> dict[str, Params]:
        if self._config.train.value_clip is None:
            return {}
        # A copy, since an array that is in the state twice could not be donated.
        copy = jax.tree.map(jnp.copy, under_prefix(CRITIC, critic))
        return {"old": with_prefix(_OLD_CRITIC, copy)}

    def _updated(
        self, state: State, total: Params, denominator: Array, rates: Rates
    ) -> tuple[State, dict[str, Array]]:
        step = functools.partial(self.optimizer.step, denominator=denominator)
        if not self.critic:
            params, moments, norm = step(*state, total, rates.policy)
            return State(params, moments), {"grad_norm": norm}
        # Each is clipped by its own norm, or the critic's errors would set the policy's step size.
        (policy, critic), (total, critic_total) = _split(state.params), _split(total)
        moments, norms = self._as_old(critic), {}
        policy, moments["policy"], norms["grad_norm"] = step(
            policy, state.optimizer["policy"], total, rates.policy
        )
        critic, moments["critic"], norms["critic_grad_norm"] = step(
            critic, state.optimizer["critic"], critic_total, rates.critic
        )
        return State(policy | critic, moments), norms


def _split(params: Params) -> tuple[Params, Params]:
    """All but the critic's, and the critic's."""
    critic = {name: array for name, array in params.items() if name.startswith(CRITIC)}
    return {name: array for name, array in params.items() if name not in critic}, critic
