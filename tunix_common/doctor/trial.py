"""The prompts and the weight update on which the doctor compares a sampler with the trainer.

The two never run together: a TPU chip serves one process, and a large model leaves no room for both.
The sampler goes first. It replies to the prompts, takes the update, and replies again. The trainer
then scores those replies. Each side works the update out for itself, so only tokens pass between them.
"""

import random
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from tokenizers import Tokenizer

from tunix_common.config.lora import LoraConfig
from tunix_common.models.adapters import adapter_shapes
from tunix_common.models.config import ModelConfig
from tunix_common.models.tensors import StoredTensors, tensor_shapes

TEMPERATURE = 2.0
"""It draws unlikely tokens too. A likely one has a logprob near 0, even from a faulty engine."""
DRAWS = 4
"""How many replies each prompt gets. They fit in one row of the trainer's, beside their prompt."""
SHRINK = 0.75
"""The update multiplies every weight by this. Any model notices, and none becomes unstable."""
# With LoRA, the update is a random adapter that changes a matrix's outputs by about this share.
_ADAPTER_SHARE = 0.25
_SHORT_TOKENS = 64
_REPLY_TOKENS = 32
_WORDS = {
    "who": "baker captain doctor farmer judge miner nurse painter sailor tailor teacher weaver",
    "did": "bought counted found hid lost mended painted sold stole washed weighed wrapped",
    "what": "anchors barrels candles drums helmets kettles ladders lamps maps ropes saddles spoons",
    "where": "Athens Berlin Cairo Dublin Lagos Lima Lisbon Madrid Mumbai Oslo Quito Tokyo",
}


class Reply(NamedTuple):
    """What a sampler wrote after one of the `prompts`."""

    prompt: str
    """The prompt's name."""
    version: int
    tokens: list[int]
    logprobs: list[float]


def reply_tokens(longest: int) -> int:
    """`longest` is the run's `max_episode_tokens`."""
    return min(_REPLY_TOKENS, max(longest // (4 * DRAWS), 1))


def prompts(folder: Path, vocabulary: int, longest: int) -> dict[str, np.ndarray]:
    """A short prompt, and one as long as the run allows, which shows a wrong rotary scaling or window.

    Each ends by beginning again, so the model goes on by reading what is furthest away.
    """
    long = max(longest - DRAWS * reply_tokens(longest), 1)
    tokens = _tokens(folder, vocabulary, long)

    def prompt(length: int) -> np.ndarray:
        again = min(length // 4, 24)
        return np.concatenate([tokens[: length - again], tokens[:again]])

    return {"short": prompt(min(_SHORT_TOKENS, max(long // 4, 1))), "long": prompt(long)}


def _tokens(folder: Path, vocabulary: int, count: int) -> np.ndarray:
    """Sentences that cannot be guessed. They are text, as arbitrary ids magnify rounding errors."""
    draw = random.Random(0)

    def sentence() -> str:
        who, did, what, where = (draw.choice(words.split()) for words in _WORDS.values())
        return f"The {who} {did} {draw.randrange(2, 100)} {what} in {where}."

    path, text = folder / "tokenizer.json", " ".join(sentence() for _ in range(count // 6 + 20))
    tokens = Tokenizer.from_file(str(path)).encode(text).ids if path.exists() else []
    if len(set(tokens)) < 16:  # The tokenizer cannot spell the text.
        tokens = draw.choices(range(vocabulary), k=count)
    return np.resize(tokens, count).astype(np.int32) % vocabulary


class Update(Mapping[str, np.ndarray]):
    """The trial's version 1, by Hugging Face's names. Each tensor is made when it is looked up."""

    def __init__(
        self, folder: Path, model: ModelConfig, lora: LoraConfig | None, dtype: DTypeLike
    ) -> None:
        self._stored, self._lora, self._dtype = StoredTensors(folder, model), lora, dtype
        self._shapes = adapter_shapes(lora, tensor_shapes(model)) if lora else tensor_shapes(model)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.part(name, (slice(None),) * len(self._shapes[name]))

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def part(self, name: str, box: tuple[slice, ...]) -> np.ndarray:
        """Reads no more of the model than this box of the tensor."""
        if self._lora is None:
            stored = self._stored.part(name, box)
            return np.multiply(stored, SHRINK, dtype=np.float32).astype(self._dtype)
        shape = self._shapes[name]
        gain = _ADAPTER_SHARE / self._lora.scale if ".lora_B." in name else 1
        generator = np.random.default_rng(zlib.crc32(name.encode()))
        return generator.normal(0, gain * shape[-1] ** -0.5, shape)[box].astype(self._dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)
