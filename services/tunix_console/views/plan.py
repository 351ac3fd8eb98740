"""The report of `tunixctl plan`, as text."""

from collections.abc import Iterator
from typing import Any

Report = dict[str, Any]


def describe_plan(report: Report) -> str:
    modelled = report["modelled"]
    sections = [
        _setting(report),
        _counts(report["counted"]),
        _times(modelled),
        _weights(modelled["weights"]),
        _host_memory(modelled["host_memory_gib"], modelled["requested_memory_gib"]),
        _chip_memory(report),
        _verdict(report),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections)


def _row(name: str, *cells: str) -> str:
    return f"  {name:<32}" + "".join(f"{cell:>14}" for cell in cells)


def _setting(report: Report) -> Iterator[str]:
    billions = report["parameters"] / 1e9
    yield f"Model:        {billions:.2f} billion parameters, computed in {report['precision']}"
    yield "Mesh:         " + ", ".join(f"{axis} {size}" for axis, size in report["mesh"].items())
    yield f"Micro-batch:  {report['rows']} x {report['row_tokens']:,} tokens"
    yield "Remat keeps:  " + ", ".join(["each layer's input", *report["kept_activations"]])


def _counts(counted: Report) -> Iterator[str]:
    yield "Counted in the program, for one chip and one micro-batch"
    yield _row("GB in over the interconnect", f"{counted['interconnect_bytes'] / 1e9:.1f}")
    yield _row("TFLOP in matrix products", f"{counted['product_flops'] / 1e12:.1f}")
    yield _row("TFLOP in attention", f"{counted['attention_flops'] / 1e12:.1f}")
    yield _row("attention kernel calls", f"{sum(counted['kernel_calls'].values()):,}")
    yield _row("attention kernel steps", f"{counted['kernel_steps']:,}")
    for what in counted["left_out"]:
        yield f"  The counts and the times leave out {what}."


def _times(modelled: Report) -> Iterator[str]:
    def both(name: str, key: str, form: str) -> str:
        return _row(name, *(format(modelled[o][key], form) for o in ("no_overlap", "best_overlap")))

    yield f"{'Modelled, not measured: time':<34}{'no overlap':>14}{'best overlap':>14}"
    for part, seconds in modelled["parts_seconds"].items():
        yield _row(f"{part}, s", f"{seconds:.2f}")
    yield both("a micro-batch, s", "micro_batch_seconds", ".2f")
    yield both("a step of longest episodes, s", "step_seconds", ".2f")
    yield both("tokens a second on each chip", "tokens_per_chip_second", ",.0f")
    yield both("MFU", "mfu", ".1%")


def _weights(weights: Report) -> Iterator[str]:
    yield "Modelled, not measured: seconds from a step until its weights are served"
    yield _row("by the first sampler", f"{weights['first_sampler_seconds']:.1f}")
    if weights["samplers"] > 1:
        yield _row(
            f"by the last of {weights['samplers']}", f"{weights['last_sampler_seconds']:.1f}"
        )
    yield _row("by the first, with a full copy", f"{weights['full_copy_seconds']:.1f}")


def _host_memory(services: dict[str, int], requested: dict[str, float]) -> Iterator[str]:
    yield "Modelled, not measured: GiB of host memory for each process"
    for service, size in services.items():
        yield _row(service, str(size))
        if service in requested:
            verdict = "too little" if requested[service] < size else "enough"
            yield _row(f"deploy.{service}.memory", f"{requested[service]:g}", verdict)


def _chip_memory(report: Report) -> Iterator[str]:
    yield "GiB on each of the trainer's chips"
    sizes = report["parts_gib"] | {"in all": report["needed_gib"]}
    if report["needed_gib"] is None:
        sizes["in all, roughly estimated"] = report["estimated_gib"]
    for name, size in (sizes | {"available": report["available_gib"]}).items():
        if size is not None:
            yield _row(name, f"{size:.2f}")
    for bucket in report["buckets"]:
        verdict = "fits" if bucket["fits"] else "does not fit"
        name = f"in all, at rows of {bucket['row_tokens']:,}"
        yield _row(name, f"{bucket['needed_gib']:.2f}", verdict)


def _verdict(report: Report) -> Iterator[str]:
    name = report["slice"]
    if report["fits"] is None:
        yield f"Whether it fits {name} is not known: only the TPU compiler can tell."
        yield "That comes with the `tpu` extra, on x86 Linux. See docs/tpu.md."
        if report["advice"]:
            yield "By the estimate it does not fit. Try one or more of these:"
    elif report["fits"]:
        yield f"It fits {name}."
    else:
        yield f"It does not fit {name}. Try one or more of these:"
    yield from (f"  - {line}" for line in report["advice"])
