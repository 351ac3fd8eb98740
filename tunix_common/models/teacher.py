"""Finds the model that `train.teacher` names, and refuses one that cannot score the policy's tokens."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunix_common.config import RunConfig
from tunix_common.errors import InputError
from tunix_common.models.config import ModelConfig, context_length, read_model_config
from tunix_common.models.hub import model_folder, read_config


@contextlib.contextmanager
def about_the_teacher() -> Iterator[None]:
    """An InputError from the block names `train.teacher`, where it would have named `model`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"train.teacher: {str(error).removeprefix('model: ')}") from error


def teacher_folder(config: RunConfig, *, weights: bool = False) -> Path:
    with about_the_teacher():
        folder = model_folder(str(config.train.teacher), weights=weights)
        if not folder.is_dir():
            raise InputError(f"the folder {folder} does not exist.")
    return folder


def check_teacher(config: RunConfig) -> ModelConfig:
    """Returns the teacher's configuration, or raises InputError. It reads no weights."""
    name, folder = config.train.teacher, teacher_folder(config)
    ours = _read_tokenizer(model_folder(config.model))
    with about_the_teacher():
        model = read_model_config(folder)
        if difference := _difference(ours, _read_tokenizer(folder)):
            raise InputError(
                f"`{name}` has another tokenizer than the model `{config.model}`: {difference}. A "
                "teacher scores the model's own token ids, so choose one of the same family."
            )
        longest, context = config.rollout.max_episode_tokens, context_length(read_config(folder))
        if context is not None and longest > context:
            raise InputError(
                f"`{name}` has a context of {context} tokens. Lower rollout.max_episode_tokens "
                f"({longest}) to that."
            )
    return model


def _read_tokenizer(folder: Path) -> tuple[dict[int, str], list[Any]]:
    """Each id's token, and the merges. The library reads them, as the file has had several forms."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(path := folder / "tokenizer.json"))
    except Exception as error:  # The library raises no narrower kind.
        raise InputError(f"model: {path} cannot be read: {error}") from error
    tokens = {id: token for token, id in tokenizer.get_vocab().items()}
    return tokens, json.loads(tokenizer.to_str())["model"].get("merges", [])


def _difference(
    ours: tuple[dict[int, str], list[Any]], theirs: tuple[dict[int, str], list[Any]]
) -> str | None:
    """Tokens that only the teacher has do no harm, since the policy never writes them."""
    (our_tokens, our_merges), (their_tokens, their_merges) = ours, theirs
    for id, token in sorted(our_tokens.items()):
        if (other := their_tokens.get(id)) != token:
            known = "unknown" if other is None else repr(other)
            return f"the id {id} is {token!r} to the model, and {known} to the teacher"
    return None if our_merges == their_merges else "the two split text into tokens differently"
