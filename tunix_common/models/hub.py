"""Finds a model's files, in a folder or on the Hugging Face Hub.

A model is a folder's absolute path, a name on the Hub, or `NAME@COMMIT`, whose files never change.
"""

import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from tunix_common.errors import InputError, is_disk_full
from tunix_common.outages import Backoff, first_line

T = TypeVar("T")
TEMPLATE_FILES = ["chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"]
TEXT_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "additional_chat_templates/*.jinja"]
"""The configuration, the tokenizer and the chat templates."""
STARTING_MODEL = "starting_model"
"""The folder in which a run keeps its copy of an earlier run's model."""
ORIGIN_FILE = "earlier_run"
"""In that folder: the path from this run's folder to the earlier one."""
# By name, since the Hub's client has had three HTTP libraries.
_CONNECTION_ERRORS = {
    "ChunkedEncodingError",
    "ConnectionError",
    "Timeout",
    "TimeoutError",
    "TransportError",
}
# The families that nest their text model beside a vision model, and transformers' class for it alone.
_TEXT_MODELS = {
    "gemma3": "Gemma3ForCausalLM",
    "qwen3_5": "Qwen3_5ForCausalLM",
    "qwen3_5_moe": "Qwen3_5MoeForCausalLM",
}


def model_folder(model: str, *, weights: bool = False) -> Path:
    """Returns a folder that holds the model, downloading only what is needed and missing."""
    if folder := local_model_folder(model, weights=weights):
        return folder
    try:
        return ask_hub(lambda: _snapshot(model, weights))
    except Exception as error:
        if is_disk_full(error):
            raise InputError(f"model: the disk has no room for `{model}`. ({error})") from error
        raise InputError(
            f"model: `{model}` is not a folder, and the Hugging Face Hub did not supply it "
            f"({first_line(error)}). Check the name and the connection, and set HF_TOKEN for a "
            "gated model."
        ) from error


def ask_hub(download: Callable[[], T]) -> T:
    """Calls a function that uses the Hub, again and again while the Hub has an outage."""
    backoff = Backoff("The Hugging Face Hub")
    while True:
        try:
            return download()
        except Exception as error:
            if (pause := _pause_after(error, backoff)) is None:
                raise
        time.sleep(pause)


def is_unpinned(model: str) -> bool:
    """Whether this is a name on the Hub, whose files its owner may replace."""
    return not Path(model).is_absolute() and "@" not in model


def pinned(model: str) -> str:
    """Adds a commit to a name on the Hub: the one in this machine's cache, or else the latest."""
    return f"{model}@{model_folder(model).name}" if is_unpinned(model) else model


def split_commit(model: str) -> tuple[str, str | None]:
    """The model's name or folder, and its commit if it is pinned."""
    name, _, commit = (model, "", "") if Path(model).is_absolute() else model.partition("@")
    return name, commit or None


def is_run_folder(model: str) -> bool:
    folder = Path(model)
    is_local = folder.is_absolute()
    return is_local and (folder / "run.db").is_file() and not (folder / "config.json").exists()


def origin_of(copy: Path) -> Path | None:
    """The earlier run's folder, if this is a run's copy of its model."""
    try:
        return (copy.parent / os.fsdecode((copy / ORIGIN_FILE).read_bytes())).resolve()
    except OSError:
        return None


def local_model_folder(model: str, *, weights: bool = False) -> Path | None:
    """The model's folder, or None if it would have to be downloaded."""
    if is_run_folder(model):
        raise InputError(
            f"model: {model} is a run folder, which can only be the `model` of `tunixctl train` or "
            f"`eval`. Here, name an export of it: tunixctl export {model} FOLDER"
        )
    if Path(model).is_absolute():
        return Path(model)
    try:
        folder = _snapshot(model, weights, local_files_only=True)
    except (OSError, ValueError):
        return None
    return folder if _is_complete(folder, weights) else None


def _snapshot(model: str, weights: bool, **options: Any) -> Path:
    import huggingface_hub

    wanted = [*TEXT_FILES, "*.safetensors"] if weights else TEXT_FILES
    # The Hub's `*` also matches a slash, and subfolders hold other copies of the model.
    in_subfolders = [f"*/{pattern}" for pattern in wanted if not pattern.endswith(".jinja")]
    download: Any = huggingface_hub.snapshot_download
    name, commit = split_commit(model)
    options |= {"revision": commit, "allow_patterns": wanted, "ignore_patterns": in_subfolders}
    return Path(download(name, **options))


def _pause_after(error: BaseException, backoff: Backoff) -> float | None:
    """Seconds until the download should be tried again, or None if that cannot help."""
    from huggingface_hub.errors import OfflineModeIsEnabled

    for cause in _causes(error):
        if isinstance(cause, OfflineModeIsEnabled):
            return None
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            return backoff.pause_after(cause, status)
        if _CONNECTION_ERRORS.intersection(kind.__name__ for kind in type(cause).__mro__):
            return backoff.pause_after(cause, None)
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def read_chat_templates(folder: Path) -> tuple[str, str]:
    """The model's chat template for a conversation without tools, and for one with tools.

    They are found as transformers finds them, but without the seconds that importing it takes.
    """
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (path := folder / "chat_template.jinja").is_file():
        files["default"] = path
    templates = {name: path.read_text(encoding="utf-8") for name, path in files.items()}
    # An older processor, such as Gemma 3's, saves its template in the second file.
    for name in ("tokenizer_config.json", "chat_template.json"):
        if not templates and (folder / name).is_file():
            templates = _named_templates(_read_json(folder / name).get("chat_template"))
    if not templates:
        raise InputError(f"model: {folder} has no chat template. Use an instruction-tuned model.")
    if "default" not in templates:
        raise InputError(
            f"model: {folder} has the chat templates {', '.join(templates)}, but no default one. "
            "Copy the one to use to chat_template.jinja."
        )
    return templates["default"], templates.get("tool_use", templates["default"])


def _named_templates(stored: Any) -> dict[str, str]:
    if isinstance(stored, list):
        return {entry["name"]: entry["template"] for entry in stored}
    if isinstance(stored, dict):
        return stored
    return {"default": stored} if stored else {}


def read_end_tokens(folder: Path) -> list[int]:
    """The ids at which transformers' `generate` would stop."""
    if (path := folder / "generation_config.json").is_file():
        listed = _read_json(path).get("eos_token_id")
    else:
        listed = (
            read_config(folder).get("eos_token_id") if (folder / "config.json").is_file() else []
        )
    return [listed] if isinstance(listed, int) else listed or []


def read_config(folder: Path) -> dict[str, Any]:
    """Returns the model's `config.json`. Beside a vision model, only the text model's keys."""
    keys = _read_json(folder / "config.json")
    family = str(keys.get("model_type"))
    if family not in _TEXT_MODELS:
        return keys
    shared = {k: v for k, v in keys.items() if k.endswith(("_token_id", "quantization_config"))}
    text_only = {"model_type": f"{family}_text", "architectures": [_TEXT_MODELS[family]]}
    text = keys.get("text_config") or {}
    if family == "gemma3":
        text = {"vocab_size": 262_208} | text
    elif "tie_word_embeddings" in keys:
        # The head belongs to the outer model.
        shared["tie_word_embeddings"] = keys["tie_word_embeddings"]
    return text | shared | text_only


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that the folder should hold. As in transformers, a single one wins."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists() or not index.exists():
        return [single]
    match _read_json(index):
        case {"weight_map": {**files}} if files and all(isinstance(n, str) for n in files.values()):
            return [folder / name for name in sorted(set(map(str, files.values())))]
    raise InputError(f"model: {index} is damaged: its `weight_map` names no files. Fetch it again.")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"model: {path} cannot be read: {error}") from error


def _is_complete(folder: Path, weights: bool) -> bool:
    needed = [folder / name for name in ("config.json", "tokenizer_config.json", "tokenizer.json")]
    return all(path.exists() for path in needed + (weight_files(folder) if weights else []))
