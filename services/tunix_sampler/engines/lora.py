"""Lets any engine serve a LoRA run: an update is the adapter alone, and the engine gets it merged."""

import asyncio
from collections.abc import AsyncGenerator, Mapping

from tunix_common.config.lora import LoraConfig
from tunix_common.models.adapters import Merged, adapter_shapes
from tunix_common.models.config import read_model_config
from tunix_common.models.hub import model_folder
from tunix_common.models.tensors import StoredTensors
from tunix_sampler.engines.base import Chunk, Engine, Request, Tensors
from tunix_sampler.engines.updates import checked, one_by_one


class LoraEngine:
    """Wraps an `Engine` in a LoRA run, so that the engine needs no LoRA support of its own.

    An update carries only the adapter. It is merged into the base weights from disk, one tensor at
    a time, as the wrapped engine reads them.
    """

    def __init__(self, engine: Engine, model: str, lora: LoraConfig) -> None:
        self.shapes: Mapping[str, tuple[int, ...]] = adapter_shapes(lora, engine.shapes)
        self._engine = engine
        self._model = model
        self._lora = lora
        self._base: StoredTensors

    @property
    def swap_seconds(self) -> float:
        return self._engine.swap_seconds

    async def start(self) -> None:
        # A new adapter changes nothing, so the model as it is stored is version 0.
        await self._engine.start()
        folder = await asyncio.to_thread(model_folder, self._model, weights=True)
        self._base = await asyncio.to_thread(StoredTensors, folder, read_model_config(folder))

    async def run(self) -> None:
        await self._engine.run()

    def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        return self._engine.generate(request)

    async def update(self, version: int, tensors: Tensors) -> None:
        adapter = {name: tensor async for name, tensor in checked(tensors, self.shapes)}
        await self._engine.update(version, one_by_one(Merged(self._base, adapter, self._lora)))
