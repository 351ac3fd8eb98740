"""Makes a tool of a function: its signature is the schema, and checks what the model wrote."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import docstring_parser
import pydantic
from pydantic.json_schema import GenerateJsonSchema

from tunix_common.errors import InputError
from tunix_common.tools.base import BaseTool, ToolOutput
from tunix_common.user_code.calls import call, call_method


@dataclass(frozen=True)
class _Signature:
    description: str
    arguments: type[pydantic.BaseModel]
    schema: dict[str, Any]


# Each episode has tools of its own, and reading a signature takes milliseconds.
_SIGNATURES: weakref.WeakKeyDictionary[Any, _Signature] = weakref.WeakKeyDictionary()


class FunctionTool(BaseTool):
    """Wraps a plain or `async` function as a tool. `Toolbox` does this for each function given.

    The schema comes from the function's type hints and docstring. Pydantic checks and converts the
    model's arguments, and wrong ones become an error text for the model.
    """

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        name = name or str(getattr(_original(function), "__name__", ""))
        if not name or name == "<lambda>":
            raise InputError(f"The tool {function!r} has no name. Give it one in `tool_map`.")
        self._function = function
        self._signature = _signature_of(function, name)
        super().__init__(name, self._signature.description)

    def get_json_schema(self) -> dict[str, Any]:
        parameters = copy.deepcopy(self._signature.schema)
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}

    async def apply_async(self, /, **kwargs: Any) -> ToolOutput:
        model = self._signature.arguments
        try:
            checked = model.model_validate(kwargs)
        except pydantic.ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            return ToolOutput(self.name, error=f"wrong arguments. {'; '.join(faults)}")
        arguments = {str(f.alias): getattr(checked, key) for key, f in model.model_fields.items()}
        run = call_method if self._is_plain_method() else call
        output = await run(functools.partial(self._function, **arguments))
        return output if isinstance(output, ToolOutput) else ToolOutput(self.name, output)

    def _is_plain_method(self) -> bool:
        # A partial or a callable object carries state, as a method does.
        return not (
            inspect.isfunction(self._function) or inspect.iscoroutinefunction(self._function)
        )


def _original(function: Callable[..., Any]) -> Callable[..., Any]:
    return function.func if isinstance(function, functools.partial) else function


def _signature_of(function: Callable[..., Any], name: str) -> _Signature:
    key = getattr(function, "__func__", function)
    if not inspect.isfunction(key):
        return _read_signature(function, name)
    if key not in _SIGNATURES:
        _SIGNATURES[key] = _read_signature(function, name)
    return _SIGNATURES[key]


def _read_signature(function: Callable[..., Any], name: str) -> _Signature:
    docstring = docstring_parser.parse(inspect.getdoc(_original(function)) or "")
    notes = {parameter.arg_name: parameter.description for parameter in docstring.params}
    # What a partial has filled in is not the model's to see or to change.
    filled = function.keywords if isinstance(function, functools.partial) else {}
    try:
        parameters = inspect.signature(function, eval_str=True).parameters.values()
        # The fields are numbered, since pydantic reserves names such as `schema` and `_id`.
        fields: dict[str, Any] = {
            f"field_{place}": _field(parameter, notes.get(parameter.name))
            for place, parameter in enumerate(parameters)
            if parameter.name not in filled
        }
        config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
        arguments = pydantic.create_model("Arguments", __config__=config, **fields)
        schema = arguments.model_json_schema(schema_generator=_Untitled)
    except (NameError, TypeError, ValueError, pydantic.PydanticUserError) as error:
        cause = str(error).split(". ")[0].splitlines()[0]
        raise InputError(
            f"The tool `{name}` cannot be described to a model: {cause}. "
            "Give it named parameters of types that JSON can hold."
        ) from error
    del schema["title"], schema["additionalProperties"]
    description = (docstring.description or "").strip()
    return _Signature(description, arguments, {"type": "object"} | schema)


def _field(parameter: inspect.Parameter, note: str | None) -> Any:
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise TypeError(f"`{parameter}` is {parameter.kind.description}")
    kind = Any if parameter.annotation is parameter.empty else parameter.annotation
    described: dict[str, Any] = {"description": note} if note else {}
    field = Annotated[kind, pydantic.Field(alias=parameter.name, **described)]  # type: ignore[valid-type]
    return field, ... if parameter.default is parameter.empty else parameter.default


class _Untitled(GenerateJsonSchema):
    """Leaves out each parameter's `title`, which repeats its name and costs tokens in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
