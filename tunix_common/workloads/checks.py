"""Checks that the built-in workloads share: of installed packages, arguments and task columns."""

import importlib
import inspect
from collections.abc import Mapping
from typing import Any

from tunix_common.errors import InputError


def require(module: str, extra: str) -> Any:
    """Imports a module that one of the package's extras brings."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"`{module}` cannot be imported ({error}). Run: pip install 'tunix-platform[{extra}]'"
        ) from error


def trial_instance(cls: type, args: dict[str, Any]) -> Any:
    """Builds an instance with an empty task, so that bad `args` fail when the host starts.

    Returns None for a user's subclass, which may need a task and may read any argument.
    """
    if not cls.__module__.startswith(str(__package__)):
        return None
    known = {
        parameter.name
        for base in cls.__mro__[:-1]
        for parameter in inspect.signature(base).parameters.values()
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    if stray := sorted(args.keys() - known):
        raise InputError(f"{cls.__name__} takes {', '.join(sorted(known))}, and not `{stray[0]}`.")
    return cls({}, **args)


def check_counts(least: int = 1, /, **counts: Any) -> None:
    """Raises InputError unless each keyword's value is an integer of at least `least`."""
    for name, count in counts.items():
        if type(count) is not int or count < least:
            raise InputError(f"`{name}` must be a whole number from {least} up, found {count!r}.")


def column(task: Mapping[str, Any], *names: str) -> Any:
    """The task's value under the first of these names that it has."""
    for name in names:
        if task.get(name) not in (None, ""):
            return task[name]
    raise InputError(
        f"The task has no {' or '.join(f'`{name}`' for name in names)}, only {', '.join(task)}. "
        "To rename a column, write `tasks: {file: ..., rename: {old: new}}`."
    )
