"""`nodestage bench`: its flags, and its result as text."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TypeVar

from nodestage.cli.text import table
from nodestage.control.bench.results import BenchResult, DatasetResult, StagedCopy, WorkloadResult
from nodestage.control.bench.workloads import (
    ACCELERATORS,
    UNET3D_CHECKPOINT_BYTES,
    WORKLOADS,
    Settings,
)
from nodestage.system.units import format_size, parse_seconds, parse_size

T = TypeVar("T", int, float)


def _between(parse: Callable[[str], T], least: T, most: float, limits: str) -> Callable[[str], T]:
    def read(text: str) -> T:
        try:
            value = parse(text)
        except ValueError as error:
            problem = f"{text!r} is not a whole number" if parse is int else str(error)
            raise argparse.ArgumentTypeError(problem) from None
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"{text} is out of range; give {limits}")
        return value

    return read


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--workload", action="append", choices=WORKLOADS, help="may be repeated; default: all")
    add("--accelerator", choices=ACCELERATORS, default="h100", help="default: h100")
    add(
        "--step-time",
        type=_between(parse_seconds, 0.001, 60, "1ms to 60s"),
        metavar="TIME",
        help="compute time of a step, such as 150ms, in place of the accelerator's",
    )
    add(
        "--read-threads",
        type=_between(int, 1, 256, "1 to 256"),
        metavar="N",
        help="for each rank; default: the workload's",
    )
    add("--direct", action="store_true", help="read with O_DIRECT, past the page cache")
    add(
        "--size",
        type=_between(parse_size, 1 << 20, 1 << 60, "1MiB or more"),
        help="of the files on each node; default: 4GiB, or half of what is free",
    )
    add(
        "--duration",
        type=_between(parse_seconds, 0.1, 86400, "100ms to 24h"),
        default=20.0,
        metavar="TIME",
        help="of each measurement; default: 20s",
    )
    add(
        "--checkpoint-size",
        type=_between(parse_size, 0, 1 << 60, "a smaller size"),
        default=UNET3D_CHECKPOINT_BYTES,
        metavar="SIZE",
        help="over all ranks; 0 leaves it out; default: unet3d's 499MB",
    )


def settings_from(args: argparse.Namespace) -> Settings:
    return Settings(
        workloads=list(dict.fromkeys(args.workload or WORKLOADS)),
        accelerator=args.accelerator,
        step_s=args.step_time,
        read_threads=args.read_threads,
        direct=args.direct,
        size_bytes=args.size,
        seconds=args.duration,
        checkpoint_bytes=args.checkpoint_size,
    )


def _rate(bytes_per_s: float) -> str:
    return f"{format_size(bytes_per_s)}/s"


def summary(result: BenchResult) -> str:
    header = ["WORKLOAD", "STEP", "UTILISATION", "THRESHOLD", "RESULT", "READ", "NEEDED", "SLOWEST"]
    parts = [table(header, [_workload_row(each) for each in result.workloads])]
    if rows := [row for dataset in result.datasets for row in _dataset_rows(dataset)]:
        parts.append(table(["DATASET", "READ FROM", "RATE", "FILES/S", "AGAINST SOURCE"], rows))
    if checkpoint := result.checkpoint:
        rows = [
            [verb, format_size(f.bytes), f"{f.seconds:.2f} s", _rate(f.bytes_per_s)]
            for verb, f in (("write", checkpoint.write), ("read", checkpoint.read))
        ]
        parts.append(table(["CHECKPOINT", "SIZE", "TIME", "RATE"], rows))
    parts.append("\n".join([*(f"warning: {text}" for text in result.warnings), result.note]))
    return "\n\n".join(parts)


def _workload_row(found: WorkloadResult) -> list[str]:
    fed = "fed, but see the warning" if found.page_cache_can_hold else "fed"
    return [
        found.name,
        f"{found.step_s * 1000:g} ms"
        + (f" ({found.accelerator.upper()})" if found.accelerator else ""),
        f"{found.utilisation:.1%}",
        f"{found.threshold:.0%}",
        fed if found.meets else "STARVED",
        _rate(found.bytes_per_s),
        _rate(found.needed_bytes_per_s),
        found.slowest or "-",
    ]


def _dataset_rows(dataset: DatasetResult) -> list[list[str]]:
    source, staged = dataset.source, dataset.staged
    gain = f"{staged.bytes_per_s / source.bytes_per_s:.1f}x" if source.bytes else "-"
    copy = "the staged copy" if dataset.copy is StagedCopy.CACHE else "a sample on scratch"
    return [
        [dataset.name, where, _rate(found.bytes_per_s), f"{found.files_per_s:,.0f}", ratio]
        for where, found, ratio in (("the source", source, ""), (copy, staged, gain))
    ]
