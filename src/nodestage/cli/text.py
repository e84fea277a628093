"""Commands' results as text for people."""

from __future__ import annotations

import re
import sys

from nodestage.protocol.checks import Check, warnings_of
from nodestage.protocol.codec import Json
from nodestage.protocol.events import Progress, TrainingProgress
from nodestage.report.plain import by_importance
from nodestage.report.plain import table as table
from nodestage.report.result import describe_training
from nodestage.system.terminal import inert
from nodestage.system.units import format_duration, format_size

_MOST_METRICS = 4
Outcome = tuple[Json, str]  # a command's result, and the same as text


def completed_unless(problems: list[str], **fields: object) -> Json:
    """Make the result of a command that ran to its end, and failed if it found problems."""
    if problems:
        return {"status": "failed", **fields, "error": "\n".join(problems)}
    return {"status": "completed", **fields}


def tell(line: str) -> None:
    """Print a line that is not part of the result, to stderr."""
    print(inert(line), file=sys.stderr)


def describe_progress(event: Progress, rate: float | None = None) -> str:
    done, total = event.done, event.total
    if isinstance(event, TrainingProgress):
        parts = [describe_training(event)]
    else:
        parts = [format_size(done) + (f" of {format_size(total)}" if total else "")]
        parts += [f"{format_size(rate)}/s"] if rate else []
    if rate and total > done:
        parts.append(f"{format_duration((total - done) / rate)} left")
    return ", ".join(parts)


def run_summary(result: Json) -> str:
    """Show what the train or the prestage flow returned."""
    rows = [
        [
            *(node["name"], name, f"{copy['files']:,}", format_size(copy["bytes"])),
            *(
                format_size(copy["origin_bytes"]),
                format_size(copy["peer_bytes"]),
                f"{copy['seconds']:.1f} s",
                copy["path"],
            ),
        ]
        for node in result["nodes"]
        for name, copy in node["datasets"].items()
    ]
    header = ["NODE", "DATASET", "FILES", "SIZE", "FROM SOURCE", "FROM PEERS", "TIME", "PATH"]
    lines = [table(header, rows)] if rows else []
    earlier = result["earlier"]
    whose = f" of attempt {earlier['attempt']}" if earlier else ""
    if training := result["training"]:
        figures = [f"step {training['step']}"]
        if training["resumed_from"] is not None:
            figures.append(f"resumed from step {training['resumed_from']}")
        if training["loss"] is not None:
            figures.append(f"loss {training['loss']:.4f}")
        if training["val_samples"]:
            figures.append(
                f"top-1 {training['val_top1']:.1%} and top-5 {training['val_top5']:.1%} "
                f"on {training['val_samples']:,} images"
            )
        lines.append(f"training{whose}: {', '.join(figures)}")
    elif metrics := result["metrics"]:
        shown = (f"{name} {metrics[name]:.4g}" for name in by_importance(metrics)[:_MOST_METRICS])
        lines.append(f"metrics{whose}: {', '.join(shown)}")
    lines += [f"{key}: {result[key]}" for key in ("checkpoint", "report") if result[key]]
    return "\n".join([*lines, earlier["message"] if earlier else result["status"]])


def sweep_summary(result: Json) -> str:
    """Show what the sweep flow returned."""
    if result["status"] != "completed":
        return ""
    rows = [
        [
            *(node["name"], str(len(node["dead_runs"])), str(len(node["evicted"]))),
            format_size(sum(entry["disk_bytes"] for entry in node["evicted"])),
        ]
        for node in result["nodes"]
    ]
    return table(["NODE", "DEAD RUNS", "EVICTED", "CACHE FREED"], rows)


def doctor_table(checks: dict[str, list[Check]]) -> str:
    """Show a row for each check, and then the warnings in full. Failures follow as the error."""

    def row(node: str, check: Check) -> list[str]:
        if check.ok and not check.warning:
            return [node, check.check, "ok", check.detail]
        problem = re.split(r"\.\s|\n", check.detail)[0]
        return [node, check.check, "WARNING" if check.ok else "FAILED", problem]

    rows = [row(node, check) for node, found in checks.items() for check in found]
    warned = {node: [check for check in found if check.warning] for node, found in checks.items()}
    warnings = (f"warning: {line}" for line in warnings_of(warned))
    return "\n\n".join([table(["NODE", "CHECK", "RESULT", "DETAIL"], rows), *warnings])
