"""A tool, and what it returns."""

import abc
import functools
from dataclasses import dataclass
from typing import Any

from tunix_common.user_code.calls import call_method
from tunix_common.user_code.conversion import to_text


@dataclass
class ToolOutput:
    """The result of one tool call. The model sees `error` if it is set, and otherwise `output`.

    `name` is the tool's. An `output` that is not text is shown as JSON.
    """

    name: str
    output: Any = None
    error: str | None = None
    metadata: dict[str, Any] | None = None
    """For the caller's own code. The model does not see it."""

    def __str__(self) -> str:
        """The text that the model sees."""
        return f"Error: {to_text(self.error)}" if self.error else to_text(self.output)


class BaseTool(abc.ABC):
    """The base class for a tool that needs a hand-written schema. Otherwise a function will do.

    Write `get_json_schema`, and either `apply`, which runs in the environment's thread and may
    block, or `apply_async`, which runs on the host's event loop. Both take the model's arguments as
    keywords, and these are not checked against the schema. If either raises, the model is shown the
    error and the episode goes on.

    Give `ToolEnvironment` an instance or the class. A class is built with its own name, or its key
    in `tool_map`, and with its docstring as the description.
    """

    def __init__(self, name: str, description: str) -> None:
        self.name = name
        self.description = description

    @abc.abstractmethod
    def get_json_schema(self) -> dict[str, Any]:
        """Returns {"type": "function", "function": {"name", "description", "parameters"}}."""

    def apply(self, /, **kwargs: Any) -> ToolOutput:
        raise NotImplementedError(f"{type(self).__name__} has neither `apply` nor `apply_async`.")

    async def apply_async(self, /, **kwargs: Any) -> ToolOutput:
        output: ToolOutput = await call_method(functools.partial(self.apply, **kwargs))
        return output

    def _is_plain_method(self) -> bool:
        """Whether a call takes the environment's own thread."""
        return type(self).apply_async is BaseTool.apply_async
