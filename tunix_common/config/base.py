"""What every section of the run file is built from."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
)

HUB_NAME = r"\w[\w.-]*(/\w[\w.-]*)?"
"""The pattern of a model's name on the Hugging Face Hub."""


class Section(BaseModel):
    """The base class of every part of the run file. It is immutable, and refuses unknown keys.

    The docstring under a field is that key's description in `docs/run-file.md`.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @field_validator("*", mode="wrap")
    @classmethod
    def _as_meant(
        cls, value: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> Any:
        """Reads an empty section as its defaults, and refuses `true` or `false` for a number."""
        field = cls.model_fields[str(info.field_name)]
        if value is None and (field.default_factory or isinstance(field.default, Section)):
            # A section whose keys have all been commented out.
            return field.get_default(call_default_factory=True)
        valid = validate(value)
        if isinstance(value, bool) and not isinstance(valid, bool):
            raise ValueError(f"expected a number, found {str(value).lower()}")
        return valid


def matching(pattern: str, expected: str) -> AfterValidator:
    """Refuses text that is not wholly this pattern. `expected` says in words what the pattern does."""
    checker: TypeAdapter[str] = TypeAdapter(Annotated[str, Field(pattern=f"^({pattern})$")])

    def check(text: str) -> str:
        try:
            return checker.validate_python(text)
        except ValueError:
            raise ValueError(f"expected {expected}, found {text!r}") from None

    return AfterValidator(check)


class OverrideText(str):
    """Marks a string that came from a command-line override.

    A path in one is relative to the working directory, and not to the run file.
    """


def resolve(path: str | Path, info: ValidationInfo, origin: object = None) -> Path:
    """Makes a path absolute, from the run file's folder or, for an override, the working directory.

    If `path` is only a part of the value that the user gave, pass that value as `origin`.
    """
    from_override = isinstance(origin or path, OverrideText)
    folder = Path.cwd() if from_override or not info.context else info.context["folder"]
    # A run file may have been written on Windows.
    return Path(folder, os.path.expanduser(str(path).replace("\\", "/"))).resolve()


def _path(value: Any, info: ValidationInfo) -> Any:
    return resolve(value, info) if isinstance(value, str | Path) else value


def _location(value: Any, info: ValidationInfo) -> Any:
    return value if isinstance(value, str) and "://" in value else str(_path(value, info))


def absolute_reference(value: Any, info: ValidationInfo) -> str:
    source, _, name = str(value).rpartition(":")
    if not source or not name.isidentifier():
        raise ValueError(f"expected `file.py:Name` or `package.module:Name`, found `{value}`")
    return f"{resolve(source, info, value)}:{name}" if source.endswith(".py") else str(value)


def _addresses(value: Any) -> list[str]:
    addresses = value if isinstance(value, list | tuple) else [value]
    if not addresses:
        raise ValueError("expected at least one `host:port`")
    return [_address(address) for address in addresses]


def _address(value: Any) -> str:
    match = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d+)", str(value))
    if not match or not 0 < int(match[2]) < 65536:
        raise ValueError(f"expected `host:port`, found `{value}`")
    return str(value)


LocalPath = Annotated[Path, BeforeValidator(_path)]
Location = Annotated[str, BeforeValidator(_location)]
"""A local path, or a URL such as `gs://bucket/folder`."""
Reference = Annotated[str, BeforeValidator(absolute_reference)]
"""`file.py:Name` or `package.module:Name`."""
Address = Annotated[str, BeforeValidator(_address)]
Addresses = Annotated[list[str], BeforeValidator(_addresses)]
"""One `host:port` or a list of them. A DNS name stands for every address that it resolves to."""
