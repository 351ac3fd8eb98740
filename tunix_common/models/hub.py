"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

from tunix_common.errors import InputError

TEXT_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
"""The configuration, the tokenizer and the chat template."""


def model_folder(model: str, *, weights: bool = False) -> Path:
    """Returns a folder that holds the model, downloading only what is needed and missing."""
    if Path(model).is_absolute():
        return Path(model)
    import huggingface_hub

    files = {
        "allow_patterns": [*TEXT_FILES, "*.safetensors"] if weights else TEXT_FILES,
        "ignore_patterns": ["*/*"],
    }
    download: Any = huggingface_hub.snapshot_download
    try:
        folder = Path(download(model, local_files_only=True, **files))
        if _is_complete(folder, weights):
            return folder
    except OSError:
        pass
    try:
        return Path(download(model, **files))
    except Exception as error:
        raise InputError(
            f"model: `{model}` is not a folder, and the Hugging Face Hub did not supply it "
            f"({str(error).strip().splitlines()[0]}). Check the name and the connection, and set "
            "HF_TOKEN for a gated model."
        ) from error


def read_config(folder: Path) -> dict[str, Any]:
    """Returns the model's `config.json`. For a multimodal Gemma 3, only its text model's keys."""
    path = folder / "config.json"
    try:
        keys = dict(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, ValueError) as error:
        raise InputError(f"model: {path} cannot be read: {error}") from error
    if keys.get("model_type") != "gemma3":
        return keys
    shared = {k: v for k, v in keys.items() if k.endswith(("_token_id", "quantization_config"))}
    text_only = {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
    return {"vocab_size": 262_208} | (keys.get("text_config") or {}) | shared | text_only


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that the folder should hold."""
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    names = set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values())
    return [folder / name for name in sorted(names)]


def _is_complete(folder: Path, weights: bool) -> bool:
    needed = [folder / name for name in ("config.json", "tokenizer_config.json", "tokenizer.json")]
    return all(path.exists() for path in needed + (weight_files(folder) if weights else []))
