"""The model of Tunix's trainer and rollout node, and the file that carries its weights between them."""

import functools
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tunix.dist_rl.weight_sync.weight_sync import TensorMetadata, WorkUnitId, WorkUnitMetadata
from tunix.models.automodel import AutoModel
from tunix.models.llama3 import model as llama
from tunix.models.llama3.params import create_model_from_safe_tensors


def use_llama(folder: Path) -> None:
    """Has Tunix load this folder. By itself it knows only a list of models, by name."""
    keys = json.loads((folder / "config.json").read_text())
    config = llama.ModelConfig(
        num_layers=keys["num_hidden_layers"],
        vocab_size=keys["vocab_size"],
        embed_dim=keys["hidden_size"],
        hidden_dim=keys["intermediate_size"],
        num_heads=keys["num_attention_heads"],
        head_dim=keys["hidden_size"] // keys["num_attention_heads"],
        num_kv_heads=keys["num_key_value_heads"],
        rope_theta=keys.get("rope_theta", 10_000),
        norm_eps=keys.get("rms_norm_eps", 1e-6),
        weight_tying=keys.get("tie_word_embeddings", False),
    )
    # Tunix's Llama ignores the configured value, and so would be another model.
    llama.apply_rope = functools.partial(llama.apply_rope, rope_theta=config.rope_theta)

    def load(mesh: jax.sharding.Mesh, **_: Any) -> tuple[llama.Llama3, None]:
        return create_model_from_safe_tensors(str(folder), config, mesh, np.float32), None

    AutoModel.from_pretrained = load


class WeightsFile:
    """Stands in for Raiden, Tunix's transport. The trainer calls its methods by Raiden's names.

    The orchestrator lets the rollout node read only after the trainer has written.
    """

    bound = False

    def __init__(self, folder: Path) -> None:
        self._path = folder / "weights"
        self._state: Any = None

    def bind(self, state: Any) -> None:
        self._state = state

    def d2h(self) -> None:
        with self._path.open("wb") as file:
            for leaf in jax.tree.leaves(self._state):
                np.asarray(leaf).tofile(file)
        self._state = None

    def work_unit_metadata(self, name: str = "trainer") -> WorkUnitMetadata:
        """The protocol checks that both ends list the same tensors. The file counts as one."""
        whole = TensorMetadata("file", (1,), (1,), (0,), 4)
        return WorkUnitMetadata(WorkUnitId(name), variables=(whole,))

    def read(self, like: Any) -> Any:
        with self._path.open("rb") as file:

            def read_leaf(old: jax.Array) -> jax.Array:
                new = np.fromfile(file, old.dtype, old.size).reshape(old.shape)
                return jax.device_put(new, old.sharding)

            return jax.tree.map(read_leaf, like)
