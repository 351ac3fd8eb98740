"""A trainer's publisher without the trainer, and samplers whose engine only holds its weights."""

import asyncio
import contextlib

import numpy as np

from tests.support.network import free_address
from tunix_common.models.config import read_model_config
from tunix_common.models.hub import model_folder
from tunix_common.models.tensors import tensor_shapes
from tunix_common.rpc.server import Server
from tunix_sampler.engines.base import Chunk
from tunix_sampler.service import serve_engine
from tunix_trainer.weights.probe import LENGTHS
from tunix_trainer.weights.publisher import Publisher


def network(samplers=1):
    addresses = set()
    while len(addresses) < samplers + 2:
        addresses.add(free_address())
    broker, trainer, *rest = addresses
    return {"broker": broker, "trainer": trainer, "samplers": rest}


@contextlib.asynccontextmanager
async def background(coroutine):
    task = asyncio.create_task(coroutine)
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])


@contextlib.asynccontextmanager
async def publishing(config):
    publisher = Publisher(config, read_model_config(model_folder(config.model)))
    server = Server(config, config.network.trainer)
    publisher.add_to(server)
    async with server.running(), background(publisher.run()):
        yield publisher


class UniformEngine:
    """Finds every token as likely as any other, which agrees with a trainer's `logits` of zero."""

    def __init__(self, config):
        model = read_model_config(model_folder(config.model))
        self.shapes = tensor_shapes(model)
        self.logits = np.zeros((len(LENGTHS), model.vocabulary), np.float32)
        self.logprob = -np.log(model.vocabulary)
        self.versions = [0]
        self.tensors = None
        self.swap_seconds = 0.0
        self.may_update = asyncio.Event()
        self.may_update.set()
        self.death = asyncio.get_running_loop().create_future()

    async def start(self):
        pass

    async def run(self):
        await self.death

    async def generate(self, request):
        if request.max_tokens > 1:
            yield Chunk([0], [self.logprob], self.versions[-1:])
            await asyncio.shield(self.death)
        yield Chunk([0], [self.logprob], self.versions[-1:], "length")

    async def update(self, version, tensors):
        staged = {name: tensor async for name, tensor in tensors}
        await self.may_update.wait()
        self.tensors = staged
        self.versions.append(version)


def sampling(config, address, engine):
    return background(serve_engine(config, Server(config, address), engine))
