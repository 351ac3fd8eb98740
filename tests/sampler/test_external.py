"""What the sampler does around vLLM and SGLang-Jax, without either. test_conformance.py has both."""

import asyncio
import contextlib
import itertools
import math
import os
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.support import engine_arrays
from tests.support.families import FAMILIES, write_family
from tests.support.runs import make_config
from tests.support.tiny import write_model
from tunix_common.errors import InputError
from tunix_common.models.config import read_model_config
from tunix_common.models.tensors import StoredTensors
from tunix_sampler.engines import updates
from tunix_sampler.engines.base import EngineDead, Request
from tunix_sampler.engines.external.arrays import EngineState
from tunix_sampler.engines.external.engine import AttemptPart, ExternalEngine
from tunix_sampler.engines.external.handover import RemoteStaging, serve_staging
from tunix_sampler.engines.external.settings import with_options
from tunix_sampler.engines.external.sglang_backend import SglangBackend
from tunix_sampler.engines.registry import check_engine, check_installed, make_engine
from tunix_sampler.engines.updates import one_by_one

KEYS = "model.layers.0.self_attn.k_proj.weight"


class CountingBackend:
    """Says the length of its context, as often as the test allows, and ends by itself after 5."""

    def __init__(self, folder):
        self._folder, model = folder, read_model_config(folder)
        self.tensors = dict(StoredTensors(folder, model))
        self.tree = engine_arrays.blank_state(engine_arrays.flat(self.tensors, model, 1))
        self.room = math.inf
        self.running = set()
        self.asked = []
        self.allowed = 0
        self.swaps = 0
        self.may_swap = asyncio.Event()
        self.may_swap.set()

    async def start(self):
        self._stager = EngineState(self.tree, self._folder, "float32", None, self.room).stager
        self.late_share = self._stager.late_share
        return self._stager

    async def attempt(self, name, request):
        self.running.add(name)
        self.asked.append(request.seed)
        try:
            for made in range(min(request.max_tokens, 5)):
                while name in self.running and not self.allowed:
                    await asyncio.sleep(0.001)
                if name not in self.running:
                    return
                self.allowed -= 1
                yield AttemptPart([(len(request.prompt) + made, -self.swaps)])
        finally:
            self.running.discard(name)

    async def interrupt(self, names):
        for name in reversed(list(names)):
            self.running.discard(name)
            await asyncio.sleep(0.003)

    async def swap(self):
        assert not self.running
        await self.may_swap.wait()
        self._stager.swap()
        self.swaps += 1


class RoutingBackend(CountingBackend):
    """As vLLM, it gives an attempt's routes at its end. Each is its position and the version."""

    def __init__(self, folder):
        self.running, self.asked, self.allowed, self.swaps = set(), [], 0, 0
        self.late_share = self.lost = 0

    async def start(self):
        return SimpleNamespace(stage=lambda *_: None)

    async def attempt(self, name, request):
        passed = len(request.prompt) - 1

        def routes():
            rows = [[n, self.swaps] for n in range(request.routes_from + self.lost, passed)]
            return np.array(rows, np.uint8).reshape(-1, 1, 2).repeat(2, axis=1)

        async for part in super().attempt(name, request):
            passed += 1
            is_last = passed == len(request.prompt) - 1 + request.max_tokens
            yield part._replace(routes=routes() if is_last else None)
        yield AttemptPart([], routes())

    async def swap(self):
        self.swaps += 1


@pytest.fixture
async def started(tiny_model, tmp_path):
    backend = CountingBackend(tiny_model)
    engine = ExternalEngine(make_config(tmp_path, tiny_model), backend)
    await engine.start()
    return engine, backend, backend.tensors


def request(max_tokens, seed=0):
    return Request(np.zeros(3, np.int32), max_tokens, 1, frozenset(), seed)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def test_a_reply_goes_on_across_updates_even_while_nobody_reads_it(started):
    engine, backend, tensors = started
    backend.allowed = 64
    chunks = engine.generate(request(70))
    first = await anext(chunks)
    await engine.update(7, one_by_one(tensors))
    backend.allowed = 6
    (last,) = [chunk async for chunk in chunks]
    assert first.tokens + last.tokens == list(range(3, 73))
    assert (set(first.versions), set(last.versions), last.finish) == ({0}, {7}, "length")
    assert (set(first.logprobs), set(last.logprobs)) == ({0}, {-1})


@pytest.mark.parametrize("start", [0, 2, 3])
@pytest.mark.parametrize("lost", [0, 1])
async def test_each_position_keeps_the_route_of_the_first_pass_over_it(tmp_path, start, lost):
    model = write_family(tmp_path / "model", "qwen3_moe")
    backend = RoutingBackend(model)
    engine = ExternalEngine(make_config(tmp_path, model), backend)
    await engine.start()
    tensors = StoredTensors(model, read_model_config(model))
    backend.allowed, backend.lost = 2, lost
    reply = asyncio.ensure_future(anext(engine.generate(replace(request(9), routes_from=start))))
    await until(lambda: not backend.allowed)
    await engine.update(1, one_by_one(tensors))
    await until(lambda: backend.running)
    await engine.update(2, one_by_one(tensors))  # This interrupts an attempt that has no token.
    backend.allowed, backend.lost = 7, 0
    first = [[-1, -1] if lost else [position, 0] for position in range(start, 4)]
    expected = first + [[position, 2] for position in range(4, 11)]
    assert (await reply).routes.tolist() == [[route] * 2 for route in expected]


async def test_closing_a_reply_interrupts_the_engine(started):
    engine, backend, _ = started
    backend.allowed = 64
    async with contextlib.aclosing(engine.generate(request(70))) as chunks:
        await anext(chunks)
        assert backend.running
    assert not backend.running


async def test_replies_go_on_at_the_old_version_until_the_last_tensor_has_come(started):
    engine, backend, tensors = started
    backend.allowed = 9

    async def arriving():
        async for named in one_by_one(tensors):
            yield named
        assert (await anext(engine.generate(request(3)))).versions == [0] * 3

    await engine.update(1, arriving())
    assert (await anext(engine.generate(request(3)))).versions == [1] * 3


async def test_interrupted_replies_start_again_in_the_order_of_their_arrival(started):
    engine, backend, tensors = started
    replies = asyncio.gather(*(anext(engine.generate(request(1, seed))) for seed in range(4)))
    await until(lambda: len(backend.running) == 4)
    await engine.update(1, one_by_one(tensors))
    backend.allowed = 4
    await replies
    assert backend.asked == [0, 1, 2, 3] * 2


async def test_a_swap_costs_until_the_interrupted_replies_generate_again(started, monkeypatch):
    engine, backend, tensors = started
    monkeypatch.setattr(updates, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    backend.allowed = 1
    chunks = engine.generate(request(3))
    reply = asyncio.ensure_future(anext(chunks))
    await until(lambda: not backend.allowed)
    await engine.update(1, one_by_one(tensors))
    assert 0 < engine.swap_seconds < engine.swap_seconds
    backend.allowed = 1
    await until(lambda: not backend.allowed)
    assert engine.swap_seconds == engine.swap_seconds > 2
    backend.allowed = 1
    await reply
    await chunks.aclose()
    await engine.update(2, one_by_one(tensors))
    assert engine.swap_seconds == 1


async def test_a_swap_that_has_begun_is_finished_in_spite_of_a_cancellation(started):
    engine, backend, tensors = started
    backend.may_swap.clear()
    updating = asyncio.create_task(engine.update(1, one_by_one(tensors)))
    await until(lambda: engine.swap_seconds)
    updating.cancel()
    await asyncio.wait([updating])
    backend.may_swap.set()
    backend.allowed = 1
    assert (await anext(engine.generate(request(1)))).versions == [1]


async def test_a_lack_of_room_is_logged_once(tiny_model, tmp_path, caplog):
    backend = CountingBackend(tiny_model)
    backend.room = 0
    engine = ExternalEngine(make_config(tmp_path, tiny_model), backend)
    await engine.start()
    await engine.update(1, one_by_one(backend.tensors))
    assert caplog.text.count("uploads 100% of the model while generation is paused") == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tree: tree.pop(KEYS), f"no place for the tensor {KEYS}"),
        (lambda tree: tree.update({"model.new.scale": tree[KEYS]}), "model.new"),
        (lambda tree: tree.update({KEYS: tree[KEYS].T}), KEYS),
    ],
)
async def test_a_model_that_is_not_accounted_for_is_refused(tiny_model, tmp_path, change, message):
    backend = CountingBackend(tiny_model)
    change(backend.tree)
    with pytest.raises(InputError, match=message):
        await ExternalEngine(make_config(tmp_path, tiny_model), backend).start()


def test_the_handover_is_exact_and_keeps_no_file(monkeypatch):
    staged, remote = [], RemoteStaging()
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        with remote.listening() as path:
            assert os.stat(os.path.dirname(path)).st_mode & 0o077 == 0
            serve_staging(path, SimpleNamespace(stage=lambda *given: staged.append(given)))
        tensor = np.random.default_rng(0).normal(size=(999, 1001)).astype(bfloat16)
        remote.stage(3, KEYS, tensor)
        assert not os.listdir(folder)
    ((number, name, arrived),) = staged
    assert (number, name, arrived.dtype) == (3, KEYS, bfloat16)
    assert np.array_equal(arrived, tensor)


def test_an_engine_that_cannot_stage_counts_as_dead(caplog):
    def stage(number, name, tensor):
        raise MemoryError("the device is full")

    remote = RemoteStaging()
    with remote.listening() as path:
        serve_staging(path, SimpleNamespace(stage=stage))
    with pytest.raises(EngineDead):
        remote.stage(1, KEYS, np.zeros(1))
    assert "the device is full" in caplog.text


@pytest.mark.parametrize(("engine", "command"), [("vllm", r"\[vllm\]"), ("sglang", "sglang-jax")])
def test_a_missing_engine_gives_the_command_that_installs_it(tiny_model, tmp_path, engine, command):
    here = make_config(tmp_path, tiny_model, sampler={"engine": engine})
    there = make_config(tmp_path, tiny_model, sampler={"engine": engine, "python": sys.executable})
    assert str(there.sampler.python).endswith(sys.executable.rpartition("/")[2])
    for check, config in [(make_engine, here), (check_installed, here), (check_installed, there)]:
        with pytest.raises(InputError, match=f"pip install .*{command}"):
            check(config)


@pytest.mark.parametrize("section", ["rollout", "eval"])
def test_a_temperature_that_vllm_cannot_take_is_refused(tiny_model, tmp_path, section):
    keys = {"sampler": {"engine": "vllm"}, section: {"temperature": 3}}
    with pytest.raises(InputError, match=f"{section}.temperature"):
        check_installed(make_config(tmp_path, tiny_model, **keys))


@pytest.mark.parametrize(
    ("family", "cure"), [("gemma2", "Use `bfloat16`"), ("qwen2", "Set it to 2 at most")]
)
def test_a_model_that_vllm_cannot_load_is_refused(tmp_path, family, cure):
    model = write_model(tmp_path / "model", **FAMILIES[family], num_key_value_heads=2)
    sampler = {"engine": "vllm", "tensor_parallel": 4}
    with pytest.raises(InputError, match=cure):
        check_installed(make_config(tmp_path, model, precision="float32", sampler=sampler))


_SQUARE = {"linear_value_head_dim": 16}


@pytest.mark.parametrize(
    ("family", "keys", "sampler", "message"),
    [
        (
            "qwen3_moe",
            {},
            {"engine": "sglang"},
            "`sglang` cannot be sent the weights of `qwen3_moe`",
        ),
        ("qwen3_5", {}, {"engine": "sglang"}, "weights of `qwen3_5_text`. Use `vllm`"),
        ("qwen3_moe with dense layers", {}, {}, "use_sliding_window"),
        ("qwen3_5", {}, {}, "linear_value_head_dim to be equal"),
        ("qwen3_5", _SQUARE, {"tensor_parallel": 4}, r"linear_num_key_heads \(2\) over 4"),
        ("qwen3_moe", {}, {"tensor_parallel": 16}, r"moe_intermediate_size \(24\) over 16"),
        (
            "qwen3_moe",
            {"num_experts": 6},
            {"tensor_parallel": 4, "options": {"enable_expert_parallel": True}},
            r"num_experts \(6\) over 4",
        ),
    ],
)
def test_experts_or_linear_attention_that_an_engine_cannot_serve_are_refused(
    tmp_path, family, keys, sampler, message
):
    model = write_model(tmp_path / "model", **FAMILIES[family] | keys)
    with pytest.raises(InputError, match=message):
        check_engine(make_config(tmp_path, model, sampler={"engine": "vllm"} | sampler))


def test_a_python_that_does_not_exist_is_named(tiny_model, tmp_path):
    with pytest.raises(InputError, match=r"sampler\.python: .*nowhere/python cannot be run"):
        check_installed(make_config(tmp_path, tiny_model, sampler={"python": "nowhere/python"}))


def test_options_replace_the_usual_values_and_never_the_fixed_ones(tiny_model, tmp_path):
    def merged(**options):
        config = make_config(tmp_path, tiny_model, sampler={"engine": "vllm", "options": options})
        return with_options(config, lambda seed, mode, size: None, {"seed": 1}, {"mode": "right"})

    assert merged(seed=2, size=3) == {"seed": 2, "size": 3, "mode": "right"}
    with pytest.raises(InputError, match="sets `mode` itself"):
        merged(mode="wrong")
    with pytest.raises(InputError, match="no option `sise`"):
        merged(sise=3)


@pytest.mark.parametrize(
    ("engine", "family", "kind"),
    [("vllm", "qwen3", "yarn"), ("vllm", "llama", "linear"), ("sglang", "qwen2", "yarn")],
)
def test_rotary_scaling_that_an_engine_gets_wrong_is_refused(tmp_path, engine, family, kind):
    scaling = {"rope_type": kind, "factor": 4.0, "original_max_position_embeddings": 256}
    model = write_model(tmp_path / "model", model_type=family, rope_scaling=scaling)
    check_engine(make_config(tmp_path, model))
    with pytest.raises(InputError, match=f"gets this model's `{kind}` rotary scaling wrong"):
        check_engine(make_config(tmp_path, model, sampler={"engine": engine}))


def test_on_a_tpu_sglangs_pages_leave_room_for_every_sequence(tmp_path, tiny_model, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    sections = {"sampler": {"max_sequences": 256}, "rollout": {"max_episode_tokens": 32_768}}
    options = SglangBackend(make_config(tmp_path, tiny_model, **sections))._options(lambda: None)
    # The limit of its attention backend, `get_max_running_reqests`.
    pages = math.ceil(options["context_length"] / options["page_size"])
    assert 1024 * 1024 // 2 // pages // 4 >= options["max_running_requests"] == 256
