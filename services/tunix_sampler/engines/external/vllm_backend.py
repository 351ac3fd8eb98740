"""vLLM on TPU. Its engine core has a process of its own, and this one touches no device."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator, Collection
from typing import Any

from tunix_common.config import RunConfig
from tunix_common.errors import InputError
from tunix_common.models.config import read_model_config
from tunix_common.models.hub import model_folder
from tunix_common.models.routes import replayed_routes
from tunix_common.weights.pieces import BadWeights
from tunix_sampler.engines.base import EngineDead, Request
from tunix_sampler.engines.external.engine import AttemptPart
from tunix_sampler.engines.external.handover import RemoteStaging
from tunix_sampler.engines.external.settings import precision, splits_by_expert, with_options
from tunix_sampler.engines.updates import Staging

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    # A forked child would inherit gRPC's threads in whatever state they were.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}


class VllmBackend:
    """The `Backend` for vLLM.

    New weights reach vLLM's process through `handover`, and `vllm_worker.WeightsExtension` swaps
    them in.
    """

    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._llm: Any
        self.late_share = 0.0

    async def start(self) -> Staging:
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        self._llm = await asyncio.to_thread(self._launch)
        config, lora = self._config, self._config.train.lora
        folder = await asyncio.to_thread(model_folder, config.model, weights=True)
        problems = await self._llm.collective_rpc(
            "tunix_load", args=(str(folder), precision(config), lora.model_dump() if lora else None)
        )
        if len(problems) > 1:
            raise InputError(
                "sampler.options: a vLLM sampler must have one worker, on one host. For more "
                "devices, raise sampler.tensor_parallel or sampler.replicas."
            )
        if problems[0]:
            raise BadWeights(problems[0])
        staging = RemoteStaging()
        with staging.listening() as path:
            (self.late_share,) = await self._llm.collective_rpc("tunix_connect", args=(path,))
        return staging

    def _launch(self) -> Any:
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        config = self._config
        model = read_model_config(model_folder(config.model))
        usual = {
            "enable_prefix_caching": True,
            "disable_log_stats": True,
            # With one seed, every replica would draw the same random numbers.
            "seed": secrets.randbits(31),
            # Otherwise it would load a vision tower and profile it, which needs the tokenizer.
            "limit_mm_per_prompt": {"image": 0, "video": 0},
            # As in the trainer. Rounded at each token, linear attention's state would drift.
            "mamba_ssm_cache_dtype": "float32",
            "enable_expert_parallel": splits_by_expert(config, model),
            "max_model_len": config.rollout.max_episode_tokens,
            "worker_extension_cls": "tunix_sampler.engines.external.vllm_worker.WeightsExtension",
        }
        fixed = {
            "model": str(model_folder(config.model, weights=True)),
            "dtype": precision(config),
            "max_num_seqs": config.sampler.max_sequences,
            "tensor_parallel_size": config.sampler.tensor_parallel or 1,
            "skip_tokenizer_init": True,
            "logprobs_mode": "processed_logprobs",
            # The TPU backend ranks this many tokens at each step, whatever a request asks for.
            "max_logprobs": 1,
            "generation_config": "vllm",
            "enable_return_routed_experts": replayed_routes(config, model) is not None,
        }
        options = with_options(config, AsyncEngineArgs, usual, fixed)
        try:
            return AsyncLLM.from_engine_args(AsyncEngineArgs(**options))
        except ValueError as error:
            raise InputError(f"vLLM refuses the model or sampler.options: {error}") from error

    async def watch(self) -> None:
        while not self._llm.errored:
            await asyncio.sleep(0.5)
        raise EngineDead("vLLM's engine core has ended")

    async def attempt(self, name: str, request: Request) -> AsyncIterator[AttemptPart]:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        routes_from = len(request.prompt) if request.routes_from is None else request.routes_from
        # The TPU backend refuses a seed for one request, and with logprobs=0 it returns none.
        parameters = SamplingParams(
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k,
            max_tokens=request.max_tokens,
            stop_token_ids=sorted(request.stop_tokens),
            ignore_eos=True,
            logprobs=1,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            # It gives an attempt's routes at its end, even after an abort. They are kept beside
            # the KV cache, so a cached prefix has those with which it was computed.
            routed_experts_prompt_start=routes_from,
        )
        prompt = {"prompt_token_ids": request.prompt.tolist()}
        try:
            async for output in self._llm.generate(prompt, parameters, name):
                for part in output.outputs:
                    pairs = zip(part.token_ids, part.logprobs or (), strict=True)
                    sampled = [(token, top[token].logprob) for token, top in pairs]
                    yield AttemptPart(sampled, part.routed_experts)
        except Exception as error:
            if self._llm.errored:
                raise EngineDead("vLLM's engine core has ended") from error
            raise

    async def interrupt(self, names: Collection[str]) -> None:
        await self._llm.abort(list(names))

    async def swap(self) -> None:
        # Never mode="keep": with a cleared cache, it turns each request's last token into id 0.
        await self._llm.pause_generation(mode="abort", clear_cache=False)
        await self._llm.collective_rpc("tunix_swap")
        if not await self._llm.reset_prefix_cache():
            raise EngineDead("vLLM did not drop its prefix cache")
        await self._llm.resume_generation()
