"""What the sampler does around vLLM and SGLang-Jax, without either. test_conformance.py has both."""

import asyncio
import contextlib
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from tests.support.families import FAMILIES
from tests.support.runs import make_config
from tests.support.tiny import write_model
from tunix_common.errors import InputError
from tunix_common.models.config import read_model_config
from tunix_common.models.tensors import StoredTensors, tensor_shapes
from tunix_common.weights.pieces import BadWeights
from tunix_sampler.engines.base import Request
from tunix_sampler.engines.external.engine import ExternalEngine
from tunix_sampler.engines.external.layout import EngineLayout, Parameter
from tunix_sampler.engines.external.settings import with_options
from tunix_sampler.engines.external.vllm_backend import VllmBackend
from tunix_sampler.engines.registry import check_installed, make_engine
from tunix_sampler.engines.updates import one_by_one

KEYS = "model.layers.0.self_attn.k_proj.weight"


class CountingBackend:
    """Says the length of its context, as often as the test allows, and ends by itself after 5."""

    def __init__(self, folder):
        self.parameters = [
            Parameter(name, shape if "embed" in name else shape[::-1], "float32", 1)
            for name, shape in tensor_shapes(read_model_config(folder)).items()
        ]
        self.running = set()
        self.allowed = 0
        self.swaps = 0

    async def start(self):
        return self.parameters

    async def attempt(self, name, request):
        self.running.add(name)
        try:
            for made in range(min(request.max_tokens, 5)):
                while name in self.running and not self.allowed:
                    await asyncio.sleep(0.001)
                if name not in self.running:
                    return
                self.allowed -= 1
                yield [(len(request.prompt) + made, -self.swaps)]
        finally:
            self.running.discard(name)

    async def interrupt(self, names):
        self.running -= set(names)

    @contextlib.asynccontextmanager
    async def stage(self, layout, tensors):
        yield layout.arrange(tensors, lambda index, array: array)

    async def swap(self, staged):
        assert not self.running
        self.swaps += 1


@pytest.fixture
async def started(tiny_model, tmp_path):
    backend = CountingBackend(tiny_model)
    engine = ExternalEngine(make_config(tmp_path, tiny_model), backend)
    await engine.start()
    return engine, backend, dict(StoredTensors(tiny_model, read_model_config(tiny_model)))


def request(max_tokens):
    return Request(np.zeros(3, np.int32), max_tokens, 1, frozenset(), 0)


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
    assert (set(first.logprobs), set(last.logprobs)) == ({-1}, {-2})


async def test_closing_a_reply_interrupts_the_engine(started):
    engine, backend, _ = started
    backend.allowed = 64
    async with contextlib.aclosing(engine.generate(request(70))) as chunks:
        await anext(chunks)
        assert backend.running
    assert not backend.running


@pytest.mark.parametrize("change", [{KEYS: None}, {"extra": np.zeros(1)}, {KEYS: np.zeros((2, 2))}])
async def test_an_update_with_a_tensor_amiss_changes_nothing(started, change):
    engine, backend, tensors = started
    changed = {name: array for name, array in (tensors | change).items() if array is not None}
    with pytest.raises(BadWeights, match=next(iter(change))):
        await engine.update(1, one_by_one(changed))
    assert backend.swaps == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda known: known[1:], "no place for the tensor"),
        (lambda known: [*known, Parameter("model.new.scale", (1,), "float32", 1)], "model.new"),
        (lambda known: [p._replace(shape=(3, 3)) if p.name == KEYS else p for p in known], KEYS),
    ],
)
async def test_a_model_that_is_not_accounted_for_is_refused(tiny_model, tmp_path, change, message):
    backend = CountingBackend(tiny_model)
    backend.parameters = change(backend.parameters)
    with pytest.raises(InputError, match=message):
        await ExternalEngine(make_config(tmp_path, tiny_model), backend).start()


async def test_replies_go_on_while_vllms_staged_files_are_removed(
    tiny_model, tmp_path, monkeypatch
):
    threads, remove = [], shutil.rmtree

    def noting(*arguments, **named):
        threads.append(threading.current_thread())
        remove(*arguments, **named)

    monkeypatch.setattr(shutil, "rmtree", noting)
    keys = np.ones((32, 64), np.float32)
    parameters = [Parameter(KEYS, (64, 32), "float32", 1)]
    layout = EngineLayout(parameters, {KEYS: keys.shape}, read_model_config(tiny_model))
    async with VllmBackend(make_config(tmp_path, tiny_model)).stage(layout, {KEYS: keys}) as folder:
        assert np.fromfile(f"{folder}/0", np.float32).sum() == keys.size
    assert not await asyncio.to_thread(Path(folder).exists)
    assert threads and threading.current_thread() not in threads


def test_heads_are_repeated_and_padded_as_the_engine_holds_them(tiny_model):
    keys = np.random.default_rng(0).normal(size=(32, 64)).astype(np.float32)
    parameter = Parameter(KEYS.replace("weight", "kernel"), (64, 4, 128), "float32", 1)
    layout = EngineLayout([parameter], {KEYS: keys.shape}, read_model_config(tiny_model))
    array = layout.arrange({KEYS: keys}, lambda index, array: array)[0]
    for head in range(4):
        assert np.array_equal(array[:, head, :16], keys[head // 2 * 16 :][:16].T)
    assert not array[..., 16:].any()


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
