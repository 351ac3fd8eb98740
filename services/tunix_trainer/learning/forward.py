"""The trainer's logprob of each target in a batch of tree rows."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, ShapeDtypeStruct

from tunix_common.algorithms.base import Column
from tunix_common.models.config import ModelConfig
from tunix_common.models.decoder import Activation, Decoder, Operators, TokenSplit
from tunix_common.models.parameters import active_weights, expert_weights
from tunix_common.models.placement import CONTEXT, DATA, ROWS, TENSOR, WIDTH, Placement
from tunix_common.models.routes import RouteFormat
from tunix_common.protos.broker_pb2 import Bucket, RowCosts
from tunix_trainer.attention.backends import attention_for, recurrence_for, tile_side
from tunix_trainer.learning.batches import Batch, empty_batch
from tunix_trainer.learning.expert_mesh import experts_for
from tunix_trainer.learning.head import OutputHead

Move = Callable[[Array], Array]
# A layer computes a row of this length in the time that its weights take to arrive. Both grow with
# the weights, so it hardly depends on the model. Modelled for a v6e, and for an H100 with NVLink.
_TPU_INTERCONNECT_TOKENS, _GPU_INTERCONNECT_TOKENS = 2800, 1200


class TargetScores(NamedTuple):
    """What a forward pass finds out about a batch."""

    logprobs: Array  # [rows, targets]
    entropy: Array  # [rows, targets], at each target's source
    routes: Array | None  # the routers' own choices, as `Decoder.forward` returns them


def target_logprobs(
    model: Decoder,
    batch: Batch,
    temperature: float,
    placement: Placement,
    keep: Collection[Activation],
    *,
    entropy_gradient: bool = False,
) -> TargetScores:
    """`keep` is what is saved for the backward pass. The rest is computed again there."""
    hidden, routes = final_hidden(model, batch, placement, keep)
    hidden = _token_split(placement, across=None).gather(hidden)
    head = OutputHead(placement, temperature, model.config.logit_cap, entropy_gradient)
    scores = head.score(model.head, hidden, batch, keep_logits=Activation.LOGITS in keep)
    return TargetScores(*scores, routes)


def final_hidden(
    model: Decoder, batch: Batch, placement: Placement, keep: Collection[Activation]
) -> tuple[Array, Array | None]:
    """Returns the normalized states, [rows, length, width], and the routers' choices."""
    split = _token_split(placement)
    attend = attention_for(batch, model.config.attention_cap, placement)
    linear = model.config.linear
    recur = recurrence_for(batch, linear, placement) if linear else None
    operators = Operators(attend, recur, experts_for(batch, placement))
    # The embedding is split by width, so each device looks up all the tokens of its copy's rows.
    tokens = (
        placement.constrain(batch.tokens, DATA) if placement.size(CONTEXT) > 1 else batch.tokens
    )
    hidden, routes = model.forward(
        tokens,
        batch.positions,
        operators,
        routes=given_routes(batch, model.config),
        dtype=placement.dtype,
        split=split,
        keep=keep,
    )
    return model.norm(hidden), routes


def given_routes(batch: Batch, model: ModelConfig) -> Array | None:
    """The sampler's experts for each token, as `Decoder.forward` takes them."""
    if batch.routes is None or not (stored := RouteFormat.of(model)):
        return None
    routes: Array = stored.signed(batch.routes.reshape(*batch.tokens.shape, stored.layers, -1))
    return routes


def placed_batch(
    bucket: Bucket,
    columns: Sequence[Column],
    placement: Placement,
    routes: RouteFormat | None = None,
) -> Batch:
    """The shapes of a batch in this bucket, with its rows split over the devices."""

    def placed(array: Any) -> ShapeDtypeStruct:
        sharding = placement.sharding(ROWS) if array.ndim else placement.replicated
        return ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    batch = empty_batch(bucket, columns)
    if routes:
        shape = (*batch.tokens.shape, routes.layers * routes.per_token)
        batch = batch._replace(routes=ShapeDtypeStruct(shape, routes.dtype))
    return jax.tree.map(placed, batch)


def row_costs(model: ModelConfig, placement: Placement) -> RowCosts:
    """What the broker needs to know of the step, to pack the micro-batches that take least time."""
    gathers = not placement.on_cpu and placement.size(*WIDTH) > 1
    length = _TPU_INTERCONNECT_TOKENS if placement.on_tpu else _GPU_INTERCONNECT_TOKENS
    if experts := model.experts:
        # All of a device's experts arrive, though a token is multiplied by only a few.
        arriving = 1 / placement.shape.expert - experts.per_token / experts.count
        length = round(length * (1 + arriving * expert_weights(model) / active_weights(model)))
    return RowCosts(
        min_length=length * placement.size(CONTEXT) if gathers else 0,
        tile=tile_side(placement) if placement.rows > 1 else 0,
    )


def _token_split(placement: Placement, across: str | None = CONTEXT) -> TokenSplit:
    """Each move is the other's gradient. A gathered row stays split `across` that axis.

    A plain constraint would hold a gradient to the same axes as its array. XLA would then split the
    backward pass's products by token, and gather whole matrices for them.
    """

    def gather(x: Array) -> Array:
        return placement.gather(x, (ROWS, (CONTEXT, TENSOR)), (ROWS, across))

    def scatter(x: Array) -> Array:
        return placement.constrain(x, ROWS, (CONTEXT, TENSOR))

    def embedded(x: Array) -> Array:
        # It is split by width, as its table is. Asked to trade that for rows and for tokens at once,
        # XLA gathers the whole batch on every device.
        for axes in [(DATA, None, WIDTH), (ROWS, None, CONTEXT), (ROWS, CONTEXT)]:
            x = placement.constrain(x, *axes)
        return x

    split = TokenSplit(_with_gradient(gather, scatter), _with_gradient(scatter, gather), scatter)
    return split._replace(embedded=embedded) if placement.size(CONTEXT) > 1 else split


def _with_gradient(forward: Move, backward: Move) -> Move:
    move = jax.custom_vjp(forward)
    move.defvjp(lambda x: (forward(x), None), lambda _, gradient: (backward(gradient),))
    return move
