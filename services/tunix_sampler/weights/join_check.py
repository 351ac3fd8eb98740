"""Compares an engine with the trainer, at one version, before the engine gets any work."""

import asyncio

import numpy as np

from tunix_common.errors import Mismatch
from tunix_common.protos.weights_pb2 import Probe
from tunix_common.rpc.arrays import unpack_floats, unpack_ints
from tunix_sampler.engines.base import Engine, Request

TOLERANCES = {"float32": 0.02, "bfloat16": 0.2}
"""The largest mean gap between logprobs, in nats."""

# Far from 1, to expose an engine that reports logprobs from before the temperature is applied. It
# also samples unlikely tokens, which exposes a top-k or top-p cut-off that the trainer does not
# make. 2 is the most that vLLM allows.
_TEMPERATURE = 2.0
_DRAWS = 4


async def check_engine(engine: Engine, probe: Probe, tolerance: float, max_tokens: int) -> float:
    """Returns the mean gap between the two sides' logprobs, or raises Mismatch.

    Prompts of `max_tokens` or more are skipped, since the engine may have no room for them.
    """
    tokens = unpack_ints(probe.tokens)
    logits = unpack_floats(probe.logits).reshape(len(probe.lengths), -1) / np.float64(_TEMPERATURE)
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    async def measure(draw: int) -> float:
        row = draw // _DRAWS
        request = Request(tokens[: probe.lengths[row]], 1, _TEMPERATURE, frozenset(), draw)
        (chunk,) = [chunk async for chunk in engine.generate(request) if chunk.tokens]
        return abs(chunk.logprobs[0] - expected[row, chunk.tokens[0]])

    draws = [
        draw for draw in range(len(expected) * _DRAWS) if probe.lengths[draw // _DRAWS] < max_tokens
    ]
    gap = float(np.mean(await asyncio.gather(*map(measure, draws))))
    if not gap <= tolerance:
        raise Mismatch(
            f"The sampler's logprobs differ from the trainer's by {gap:.3g} nats on average, and "
            f"{tolerance:g} is allowed. Check that both have the same model, that the engine "
            "implements it, and that nothing in sampler.options changes logprobs. If the gap is "
            "only rounding, raise sampler.join_tolerance."
        )
    return gap
