"""Line charts and the timeline, as SVG that needs no script, font or style sheet."""

from __future__ import annotations

import math
from collections.abc import Callable
from html import escape

from nodestage.report import figures
from nodestage.report.record import Phase, RunRecord
from nodestage.system.units import format_duration

Points = list[tuple[float, float]]

COLOURS = {
    Phase.ALLOCATE: "#b8bec7",
    Phase.PROBE: "#8d6fc4",
    Phase.STAGE: "#e69f00",
    Phase.START: "#8fcbec",
    Phase.TRAIN: "#0072b2",
    Phase.CHECKPOINT: "#009e73",
    Phase.CLEAN: "#cc79a7",
    Phase.IDLE: "#b8bec7",
}
_FAILED, _INK, _GRID = "#d33f2f", "#7b8490", "#8884"
_WIDTH, _HEIGHT = 440, 220
# Title, how a value is written, and the metrics drawn with their labels.
_CURVES: list[tuple[str, Callable[[float], str], dict[str, str]]] = [
    ("Loss", "{:.3g}".format, {"loss": "training", "val_loss": "validation"}),
    ("Accuracy", lambda v: f"{100 * v:.3g}%", {"val_top1": "top-1", "val_top5": "top-5"}),
    ("Images/s", "{:,g}".format, {"images_per_s": ""}),
    ("Data wait", lambda v: f"{100 * v:.3g}%", {"data_wait": ""}),
]


def ticks(most: float, least_step: float = 0.0) -> list[float]:
    """Return round numbers from 0 that reach `most`, in at most five steps."""
    most = max(most, 1e-9)
    unit = 10 ** math.floor(math.log10(most / 5))
    step = max(next(n * unit for n in (1, 2, 5, 10, 20) if n * unit * 5 >= most), least_step)
    return [n * step for n in range(max(math.ceil(most / step - 1e-9), 1) + 1)]


def _svg(width: float, height: float, title: str, parts: list[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img" '
        f'aria-label="{escape(title)}" font-family="sans-serif" font-size="12" fill="{_INK}">'
        f"{''.join(parts)}</svg>"
    )


def _text(x: float, y: float, text: str, anchor: str = "start", more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {more}>{escape(text)}</text>'


def _rule(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{_GRID}"/>'


def curves(record: RunRecord) -> str | None:
    """Draw a chart for each metric that has values, two to a row."""
    panels: list[str] = []
    for title, write, labels in _CURVES:
        lines = {label: figures.series(record, key) for key, label in labels.items()}
        if lines := {label: points for label, points in lines.items() if points}:
            left, top = len(panels) % 2 * _WIDTH, len(panels) // 2 * _HEIGHT
            panel = "".join(_panel(title, write, lines))
            panels.append(f'<g transform="translate({left} {top})">{panel}</g>')
    height = math.ceil(len(panels) / 2) * _HEIGHT
    return _svg(2 * _WIDTH, height, "Metrics by epoch", panels) if panels else None


def _panel(title: str, write: Callable[[float], str], lines: dict[str, Points]) -> list[str]:
    left, right, top, bottom = 56, _WIDTH - 24, 34, _HEIGHT - 40
    xs = ticks(max(x for points in lines.values() for x, _ in points), 1)
    ys = ticks(max(y for points in lines.values() for _, y in points) or 1)

    def at(x: float, y: float) -> tuple[float, float]:
        return left + (right - left) * x / xs[-1], bottom - (bottom - top) * max(y, 0) / ys[-1]

    parts = [_text(left, 18, title, more='font-weight="bold" font-size="13"')]
    parts.append(_text((left + right) / 2, bottom + 31, "epoch", "middle"))
    parts += [_text(at(x, 0)[0], bottom + 16, f"{x:g}", "middle") for x in xs]
    for y in ys:
        height = at(0, y)[1]
        parts += [_rule(left, height, right, height), _text(left - 6, height + 4, write(y), "end")]
    for number, (label, points) in enumerate(lines.items()):
        colour = (COLOURS[Phase.TRAIN], COLOURS[Phase.STAGE])[number]
        spots = [at(*point) for point in points]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in spots)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        for x, y in spots if len(spots) <= 40 else spots[-1:]:
            parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5" fill="{colour}"/>')
        legend_at = right - 80 * (len(lines) - 1 - number)
        parts.append(_text(legend_at, 18, label, "end", f'fill="{colour}"'))
    return parts


def timeline(record: RunRecord) -> str:
    """Draw each node's phases in a row, with a mark above the rows for each checkpoint."""
    spans = [span for allocation in record.allocations for span in allocation.timeline()]
    rows = {node: row for row, node in enumerate(dict.fromkeys(span.node for span in spans))}
    began = record.allocations[0].asked_at
    whole_s = max(max(span.ended for span in spans) - began, 0.001)
    unit, unit_s = ("h", 3600) if whole_s > 18000 else ("min", 60) if whole_s > 300 else ("s", 1)
    left, right = 16 + 7 * min(max(map(len, rows)), 24), 2 * _WIDTH - 20
    pitch = 26 if len(rows) <= 16 else 14
    bottom = 16 + pitch * len(rows)

    def x_of(at: float) -> float:
        return left + (right - left) * (at - began) / whole_s

    parts = []
    for tick in ticks(whole_s / unit_s):
        if (x := x_of(began + tick * unit_s)) <= right:
            parts += [_rule(x, 12, x, bottom), _text(x, bottom + 14, f"{tick:g} {unit}", "middle")]
    for node, row in rows.items():
        name = node if len(node) <= 24 else f"…{node[-23:]}"
        parts.append(_text(left - 8, 18 + pitch * (row + 0.5), name, "end"))
    for span in spans:
        x, y = x_of(span.began), 16 + pitch * rows[span.node]
        what = f"{span.node}: {span.phase.value} {span.detail}".rstrip()
        what += ", cut short" * span.failed
        edge = f' stroke="{_FAILED}" stroke-width="2"' * span.failed
        parts.append(
            f'<rect x="{x:.1f}" y="{y}" width="{max(x_of(span.ended) - x, 1):.1f}" '
            f'height="{pitch - 4}" fill="{COLOURS[span.phase]}"{edge}><title>{escape(what)}: '
            f"{format_duration(span.ended - span.began)}</title></rect>"
        )
    marks = {round(x_of(at)): url for each in record.allocations for at, url in each.checkpoints}
    for mark, url in marks.items():
        parts.append(
            f'<path d="M{mark - 4} 3h8l-4 9z" fill="{COLOURS[Phase.CHECKPOINT]}">'
            f"<title>{escape(record.scrub(url))}</title></path>"
        )
    return _svg(2 * _WIDTH, bottom + 20, "Each node's phases", parts)
