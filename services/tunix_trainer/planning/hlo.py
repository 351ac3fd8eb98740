"""Reads XLA's text form of a program, far enough to count what it does."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

_COMPUTATION = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) \(")
_INSTRUCTION = re.compile(
    r"\s+(?:ROOT )?%(?P<name>\S+) = (?P<type>.+?) (?P<opcode>[a-z][a-z0-9-]*)"
    r"\((?P<operands>[^)]*)\)(?P<attributes>.*)",
    re.DOTALL,
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.#-]+)")


class Shape(NamedTuple):
    """An array's dimensions on one device, and the width of its elements."""

    dimensions: tuple[int, ...]
    bits: int

    @property
    def elements(self) -> int:
        return math.prod(self.dimensions)

    @property
    def bytes(self) -> int:
        return self.elements * self.bits // 8


@dataclass(frozen=True)
class Instruction:
    """One operation. An operand `name#2` is the third result of the instruction `name`."""

    name: str
    opcode: str
    results: list[Shape]
    operands: list[str]
    literal: str
    """What stands between its brackets, which for a constant is the value."""
    attributes: str

    @property
    def bytes(self) -> int:
        return sum(shape.bytes for shape in self.results)

    def attribute(self, key: str) -> str:
        """The text of a value such as `%body` or `{0,1}`, which is empty if there is none."""
        found = re.search(rf"\b{key}=(\{{[^}}]*\}}|[^,\s]*)", self.attributes)
        return found[1] if found else ""

    def called(self, key: str) -> list[str]:
        """The names of the computations in an attribute."""
        return _NAME.findall(self.attribute(key))

    @property
    def group_size(self) -> int:
        """How many devices take part in one collective. XLA writes their groups in three ways."""
        groups = self.attributes.partition("replica_groups=")[2]
        if on_mesh := re.match(r"mesh\[(.*?)\].*?\{(.*?)\}", groups):
            sizes = dict(re.findall(r"'(\w+)'=(\d+)", on_mesh[1]))
            # An axis is 'name', or 'name':(stride)size for a part of it.
            axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", on_mesh[2])
            return math.prod(int(part or sizes[name]) for name, part in axes)
        if as_grid := re.match(r"\[\d+,(\d+)\]", groups):
            return int(as_grid[1])
        if as_lists := re.match(r"\{\{(.*?)\}", groups):
            return len(as_lists[1].split(","))
        return 2  # A permute has no groups. It goes from one device to another.


class Computation(dict[str, Instruction]):
    """The instructions of the main function, a loop's body or a branch, by name."""

    def producer(self, operand: str) -> Instruction:
        return self[operand.partition("#")[0]]

    def shapes(self, operand: str) -> list[Shape]:
        results, place = self.producer(operand).results, operand.partition("#")[2]
        return [results[int(place)]] if place else results

    def users(self, instruction: Instruction) -> list[Instruction]:
        return [other for other in self.values() if instruction.name in other.operands]


class HloProgram:
    """A program's computations, by name, and the one at which it starts."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        current = Computation()
        # An instruction may span lines, as a kernel's attributes can hold line breaks.
        for statement in re.split(r"\n(?= *(?:ENTRY |ROOT )?%)", text):
            if header := _COMPUTATION.match(statement):
                current = self.computations[header["name"]] = Computation()
                if header["entry"]:
                    self.entry = current
            elif line := _INSTRUCTION.match(statement):
                current[line["name"]] = Instruction(
                    line["name"],
                    line["opcode"],
                    [_shape(*array) for array in _ARRAY.findall(line["type"])],
                    _NAME.findall(line["operands"]),
                    line["operands"],
                    line["attributes"],
                )

    def called(self, instruction: Instruction, key: str) -> list[Computation]:
        return [self.computations[name] for name in instruction.called(key)]

    def trips(self, loop: Instruction) -> int | None:
        """How often a `while` runs, or None if data decides. A scan counts from 0 to a constant.

        A loop that `blocks.repeat` made says how often it usually runs.
        """
        if usual := re.search(r'usually_(\d+)_turns\)*/while"', loop.attributes):
            return int(usual[1])
        (condition,) = self.called(loop, "condition")
        *_, test = condition.values()
        if test.opcode == "compare" and test.attribute("direction") == "LT":
            limit = condition.producer(test.operands[1])
            if limit.opcode == "constant" and limit.literal.isdigit():
                return int(limit.literal)
        return None


def _shape(bits: str, dimensions: str) -> Shape:
    return Shape(tuple(int(n) for n in dimensions.split(",") if n), int(bits or 8))
