"""Commands' results as text for people."""

from __future__ import annotations

import sys
import time

from nodestage.protocol.codec import Json
from nodestage.protocol.events import Progress, TrainingProgress
from nodestage.report.result import describe_training
from nodestage.system.units import format_duration, format_size

Outcome = tuple[Json, str]  # a command's result, and the same as text


def tell(line: str) -> None:
    print(line, file=sys.stderr)


def table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
    return "\n".join(lines)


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
        lines.append(f"training: {', '.join(figures)}")
    lines += [f"{key}: {result[key]}" for key in ("checkpoint", "report") if result[key]]
    return "\n".join([*lines, result["status"]])


def sweep_summary(result: Json) -> str:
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


def doctor_table(nodes: list[Json]) -> str:
    rows = [
        [node["name"], check["check"], "ok" if check["ok"] else "FAILED", check["detail"]]
        for node in nodes
        for check in node["checks"]
    ]
    return table(["NODE", "CHECK", "RESULT", "DETAIL"], rows)


def cache_table(nodes: list[Json]) -> str:
    rows = []
    for node in nodes:
        for group in ("entries", "evicted", "in_use"):
            for entry in node.get(group, []):
                used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry["last_used"]))
                size, files = format_size(entry["disk_bytes"]), f"{entry['files']:,}"
                rows.append(
                    [node["name"], _state(entry, group), files, size, used, entry["source"]]
                )
    header = ["NODE", "STATE", "FILES", "ON DISK", "LAST USED", "SOURCE"]
    kept = [
        f"{node['name']}: undelivered checkpoint in {path}"
        for node in nodes
        for path in node.get("undelivered", [])
    ]
    return "\n".join([table(header, rows) if rows else "Nothing is cached.", *kept])


def _state(entry: Json, group: str) -> str:
    if group == "evicted":
        return group
    if "damaged" in entry:
        return (
            "repaired" if entry.get("repaired") else "damaged" if entry["damaged"] else "verified"
        )
    marks = [mark.replace("_", " ") for mark in ("pinned", "in_use") if entry.get(mark)]
    return ", ".join([entry["state"], *marks])


def cache_problem(nodes: list[Json]) -> str:
    lines = []
    for node in nodes:
        for entry in node.get("entries", []):
            if (damaged := entry.get("damaged")) and not entry["repaired"]:
                names = ", ".join(damaged[:5]) + (" and more" if len(damaged) > 5 else "")
                problem = f"{entry['source']} is damaged in {names}. {entry['why_not']}"
                lines.append(f"{node['name']}: {problem}")
        for entry in node.get("in_use", []):
            lines.append(f"{node['name']}: {entry['source']} is in use. Evict it after that run.")
    return "\n".join(lines)
