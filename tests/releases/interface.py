"""Describes what users' programs rely on: algorithms' names, the run file, and the commands.

A description maps each subject to a fact. A list may gain items in a later release, and any other
fact must stay as it is. `record.py` runs this file against a release, so it imports only what every
release has.
"""

import importlib
import inspect
import itertools
import json
import re
import typing

import typer
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from tunix_common.config import RunConfig
from tunix_console.cli import app

ALGORITHM_MODULES = ("advantages", "aggregations", "filters", "losses", "schedules")
# Each key is tried with these, so that a narrower type or range shows.
SAMPLES = [
    None,
    True,
    0,
    1,
    2,
    0.5,
    1.5,
    10**6,
    "text",
    "a.py:f",
    "host:1",
    [],
    [1],
    ["host:1"],
    {},
]
ALGORITHM_KEYS = ("advantage", "aggregation", "filter", "ratio", "loss", "clip", "clip_high")


def describe():
    return dict(itertools.chain(algorithms(), run_file(), algorithm_defaults(), commands()))


def broken(released, current):
    """A line for each fact of a release that no longer holds."""
    problems = []
    for subject, fact in released.items():
        if subject not in current:
            problems.append(f"{subject}: is gone")
        elif isinstance(fact, list):
            if lost := [item for item in fact if item not in current[subject]]:
                problems.append(f"{subject}: has lost {', '.join(lost)}")
        elif subject.endswith(" requires") and set(current[subject].split()) < set(fact.split()):
            continue  # Whoever gives what is now optional loses nothing.
        elif current[subject] != fact:
            problems.append(f"{subject}: was {fact}, is {current[subject]}")
    return problems


def algorithms():
    for short in ALGORITHM_MODULES:
        module = importlib.import_module(f"tunix_common.algorithms.{short}")
        for name, value in vars(module).items():
            is_ours = getattr(value, "__module__", "").startswith("tunix_common.algorithms")
            if is_ours and callable(value) and not name.startswith("_"):
                yield from _signature(f"algorithms.{short}.{name}", value)


def _signature(subject, function):
    parameters = inspect.signature(function).parameters.values()
    yield f"{subject} requires", " ".join(p.name for p in parameters if p.default is p.empty)
    for place, parameter in enumerate(parameters):
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{subject} argument {place}", parameter.name
        if parameter.default is not parameter.empty:
            yield f"{subject} {parameter.name} default", repr(parameter.default)


def run_file(section=RunConfig, path="run file", defaults=None):
    """`defaults` is the section as loaded, if its validators may fill in more than its fields do."""
    fields = section.model_fields
    required = [field.alias or name for name, field in fields.items() if field.is_required()]
    yield f"{path} requires", " ".join(sorted(required))
    for name, field in fields.items():
        key = f"{path}{' ' if section is RunConfig else '.'}{field.alias or name}"
        default = field.get_default(call_default_factory=True)
        if defaults and name != "steps":
            default = getattr(defaults, name)
        if not (field.is_required() or isinstance(default, BaseModel)):
            yield f"{key} default", _json(default)
        if inner := _section_in(field.annotation):
            yield from run_file(inner, key, _train() if name == "train" else None)
        else:
            yield f"{key} accepts", [_json(value) for value in _accepted(field)]


def _section_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, typing.get_args(annotation))), None)


def _literals(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for inner in typing.get_args(annotation) for choice in _literals(inner)]


def _accepted(field):
    """Those of the samples and the key's own choices that it takes."""
    adapter = TypeAdapter(field.rebuild_annotation())

    def takes(value):
        try:
            taken = adapter.validate_python(value)
        except ValidationError:
            return False
        # Text may be parsed. Any other conversion, such as of `true` to 1, is no promise.
        unchanged = taken == value and isinstance(taken, bool) == isinstance(value, bool)
        return unchanged or isinstance(value, str)

    choices = _literals(field.annotation)
    if not takes("text"):
        # A key that also takes a function lists its built-in ones only in its description.
        choices += re.findall(r"`(\w+)`", field.description or "")
    choices = list(dict.fromkeys(choices))
    return list(filter(takes, [*SAMPLES, *choices, *([choice] for choice in choices)]))


def _train(**keys):
    """The `train` section as a run gets it."""
    source = "demonstrations" if keys.get("algorithm") == "sft" else "tasks"
    environment = {"name": "any", "class": "any:Any", source: "any.jsonl"}
    rest = {"model": "any/any", "run_dir": "any", "environments": [environment]}
    if keys.get("algorithm") == "distill":
        keys["teacher"] = "any/any"
    return RunConfig.model_validate(rest | {"train": {"steps": 1} | keys}).train


def algorithm_defaults():
    """An algorithm sets other keys' defaults, and the two bounds follow further keys."""
    changes = [{}, {"ratio": "episode"}, {"clip": 0.1}, {"clip_high": 0.1}]
    changes += [{"loss": loss} for loss in ("clip", "truncate", "dppo")]
    for algorithm in _accepted(type(_train()).model_fields["algorithm"]):
        if algorithm not in SAMPLES:
            for change in changes:
                keys = {"algorithm": algorithm} | change
                train = _train(**keys)
                given = " ".join(f"{key}={value}" for key, value in keys.items())
                values = (f"{key}={_json(getattr(train, key))}" for key in ALGORITHM_KEYS)
                yield f"run file train with {given}", " ".join(values)


def commands():
    group = typer.main.get_command(app)
    yield from _command("tunixctl", group)
    for name, command in group.commands.items():
        yield from _command(f"tunixctl {name}", command)


def _command(subject, command):
    arguments = [p for p in command.params if isinstance(p, typer.core.TyperArgument)]
    labels = {p.name: p.opts + p.secondary_opts for p in command.params}
    labels |= {p.name: [f"argument {place}"] for place, p in enumerate(arguments)}
    required = [max(labels[p.name], key=len) for p in command.params if p.required]
    yield f"{subject} requires", ", ".join(sorted(required))
    for parameter in command.params:
        for label in labels[parameter.name]:
            yield f"{subject} {label}", _traits(parameter)


def _traits(parameter):
    kind = parameter.type_descriptor.annotation
    traits = [f"choice {choice}" for choice in getattr(kind, "__members__", ())]
    traits = traits or [f"takes {'nothing' if kind is bool else kind.__name__}"]
    if not parameter.required:
        traits.append(f"default {_json(parameter.default)}")
    if parameter.envvar:
        traits.append(f"from ${parameter.envvar}")
    return (
        [*traits, f"range {parameter.min} to {parameter.max}"] if kind in (int, float) else traits
    )


def _json(value):
    """One spelling for each value, in which 1.0 is 1."""
    value = to_jsonable_python(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value)


if __name__ == "__main__":
    lines = (f"{json.dumps(subject)}: {json.dumps(fact)}" for subject, fact in describe().items())
    print("{\n" + ",\n".join(lines) + "\n}")
