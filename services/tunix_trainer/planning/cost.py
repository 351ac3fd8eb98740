"""Counts what one device does in a partitioned program, and models how long that takes.

Bytes, FLOPs, calls and steps are counts. Seconds are a roofline model: no pass of the TPU compiler
has run on the program, so its fusions, layouts and overlap are guessed.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from tunix_trainer.planning.hlo import Computation, HloProgram, Instruction
from tunix_trainer.planning.kernels import attention_call
from tunix_trainer.planning.speeds import PRODUCT_SHARE, DeviceSpeed

_COLLECTIVES = {"all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute"}
_REARRANGING = {"reduce", "reduce-window", "transpose", "scatter", "concatenate", "sort", "pad"}
# What a loop's turn is handed by the last.
_CARRIED = {"parameter", "get-tuple-element"}
# These have their results in memory. Any other is element-wise, and fuses into what reads it.
_IN_MEMORY = {
    *_COLLECTIVES,
    *_REARRANGING,
    *("parameter", "constant", "iota", "partition-id", "tuple", "get-tuple-element", "opt-barrier"),
    *("dot", "ragged-dot", "convolution", "custom-call", "gather", "dynamic-update-slice"),
    *("while", "conditional", "call"),
}
# A TPU makes one float32 product from this many in bfloat16.
_FLOAT32_PASSES = 6


@dataclass
class Cost:
    """The work of one device in a program, or in a part of one."""

    interconnect_bytes: float = 0
    """What the device receives from others."""
    product_flops: float = 0
    attention_flops: float = 0
    kernel_calls: Counter[str] = field(default_factory=Counter)
    kernel_steps: int = 0
    seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(["products", "collectives", "attention", "other"], 0)
    )
    exposed_seconds: float = 0
    """The part of the collectives' time that no schedule could hide: that in a branch."""
    hidden_seconds: float = 0
    """The part that the best schedule would hide behind the other work of the same loop."""
    uncounted: set[str] = field(default_factory=set)
    """What these figures leave out."""

    @property
    def no_overlap(self) -> float:
        return sum(self.seconds.values())

    @property
    def best_overlap(self) -> float:
        return self.no_overlap - self.hidden_seconds

    def add(self, part: "Cost", times: int = 1) -> None:
        self.interconnect_bytes += times * part.interconnect_bytes
        self.product_flops += times * part.product_flops
        self.attention_flops += times * part.attention_flops
        self.kernel_calls.update({name: times * n for name, n in part.kernel_calls.items()})
        self.kernel_steps += times * part.kernel_steps
        for kind, seconds in part.seconds.items():
            self.seconds[kind] += times * seconds
        self.exposed_seconds += times * part.exposed_seconds
        self.hidden_seconds += times * part.hidden_seconds
        self.uncounted |= part.uncounted


def cost_of(hlo: str, speed: DeviceSpeed) -> Cost:
    """The cost of one run of a program, in which each conditional takes its slowest branch."""
    program = HloProgram(hlo)
    return _Roofline(program, speed).computation(program.entry)


@dataclass(frozen=True)
class _Roofline:
    program: HloProgram
    speed: DeviceSpeed

    def computation(self, computation: Computation) -> Cost:
        total = Cost()
        for instruction in computation.values():
            total.add(self._instruction(instruction, computation))
        return total

    def _instruction(self, one: Instruction, within: Computation) -> Cost:
        if one.opcode == "while":
            return self._loop(one)
        if one.opcode == "conditional":
            return self._slowest_branch(one)
        if one.opcode == "call":
            return self.computation(*self.program.called(one, "to_apply"))
        if one.opcode in ("dot", "ragged-dot"):
            return self._product(one, within)
        if one.opcode in _COLLECTIVES:
            return self._collective(one, within)
        if one.attribute("custom_call_target") == '"tpu_custom_call"':
            return self._kernel(one, within)
        if one.opcode in ("convolution", "ragged-all-to-all"):
            return Cost(uncounted={f"the operation {one.opcode}"})
        return Cost(seconds={"other": _bytes_moved(one, within) / self.speed.memory_bytes})

    def _loop(self, loop: Instruction) -> Cost:
        body = self.computation(*self.program.called(loop, "body"))
        collectives = body.seconds["collectives"]
        body.hidden_seconds = min(collectives - body.exposed_seconds, body.no_overlap - collectives)
        total, trips = Cost(), self.program.trips(loop)
        if trips is None:
            total.uncounted.add("all but one turn of a loop whose length depends on the data")
        total.add(body, 1 if trips is None else trips)
        return total

    def _slowest_branch(self, conditional: Instruction) -> Cost:
        keys = ("branch_computations", "true_computation", "false_computation")
        branches = [branch for key in keys for branch in self.program.called(conditional, key)]
        slowest = max(map(self.computation, branches), key=lambda cost: cost.no_overlap)
        slowest.exposed_seconds, slowest.hidden_seconds = slowest.seconds["collectives"], 0
        return slowest

    def _product(self, dot: Instruction, within: Computation) -> Cost:
        (left,), (result,) = within.shapes(dot.operands[0]), dot.results
        summed = re.findall(r"\d+", dot.attribute("lhs_contracting_dims"))
        flops = 2 * result.elements * math.prod(left.dimensions[int(axis)] for axis in summed)
        if dot.attribute("lhs_ragged_dims") == dot.attribute("lhs_contracting_dims") != "":
            flops //= result.dimensions[0]  # Each group's result sums only that group's rows.
        passes = _FLOAT32_PASSES if "highest" in dot.attribute("operand_precision") else 1
        multiplying = passes * flops / (PRODUCT_SHARE * self.speed.flops)
        moving = (result.bytes + _bytes_read(dot.operands, within)) / self.speed.memory_bytes
        return Cost(product_flops=flops, seconds={"products": max(multiplying, moving)})

    def _collective(self, one: Instruction, within: Computation) -> Cost:
        devices = one.group_size
        from_others = one.bytes * (devices - 1) / devices
        if one.opcode == "collective-permute":
            received: float = one.bytes
        elif one.opcode == "reduce-scatter":
            received = from_others * devices
        elif one.opcode == "all-reduce":
            # An all-reduce scatters and then gathers. The partitioner also writes a reduce-scatter
            # as an all-reduce and a slice, and the TPU compiler joins those two again.
            sliced = [user.opcode for user in within.users(one)] == ["dynamic-slice"]
            received = from_others if sliced else 2 * from_others
        else:
            received = from_others
        # Small slices do not wrap around, so a chip in a corner has two links, and a pair has one.
        bandwidth = self.speed.link_bytes * (2 if devices > 2 else 1)
        return Cost(interconnect_bytes=received, seconds={"collectives": received / bandwidth})

    def _kernel(self, one: Instruction, within: Computation) -> Cost:
        call = attention_call(one, within, self.speed)
        if call is None:
            return Cost(uncounted={"a kernel other than attention's"})
        return Cost(
            attention_flops=call.flops,
            kernel_calls=Counter([call.name]),
            kernel_steps=call.steps,
            seconds={"attention": call.seconds},
        )


def _bytes_moved(one: Instruction, within: Computation) -> int:
    """What an instruction that computes little reads from memory and writes to it."""
    if one.opcode == "scatter" and within.producer(one.operands[0]).opcode in _CARRIED:
        return 3 * sum(shape.bytes for shape in within.shapes(one.operands[-1]))  # It is in place.
    if one.opcode in _REARRANGING:
        return one.bytes + _bytes_read(one.operands, within)
    if one.opcode == "gather":
        return 2 * one.bytes
    if one.opcode == "dynamic-update-slice":
        return 2 * _bytes_read(one.operands[1:2], within)
    if one.opcode == "tuple":
        # Element-wise results have to be written out where they enter or leave a loop or a branch.
        fused = [n for n in one.operands if within.producer(n).opcode not in _IN_MEMORY | {"copy"}]
        return sum(within.producer(n).bytes for n in fused) + _bytes_read(fused, within)
    return 0


def _bytes_read(operands: Iterable[str], within: Computation) -> int:
    """The size of the arrays in memory from which these operands are computed."""
    pending, seen, total = set(operands), set(), 0
    while pending:
        seen.add(operand := pending.pop())
        producer = within.producer(operand)
        if producer.opcode in _IN_MEMORY or producer.opcode == "dynamic-slice":
            total += sum(shape.bytes for shape in within.shapes(operand))
        else:
            pending |= set(producer.operands) - seen
    return total
