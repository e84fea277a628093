"""The timeline and the parts of charts, as SVG that needs no script, font or style sheet."""

from __future__ import annotations

import math
from html import escape

from nodestage.report.record import Phase, RunRecord
from nodestage.system.units import format_duration

COLOURS = {
    Phase.ALLOCATE: "#b8bec7",
    Phase.PROBE: "#8d6fc4",
    Phase.STAGE: "#e69f00",
    Phase.RESTORE: "#f0d242",
    Phase.LOST: "#d33f2f",
    Phase.START: "#8fcbec",
    Phase.TRAIN: "#0072b2",
    Phase.CHECKPOINT: "#009e73",
    Phase.CLEAN: "#cc79a7",
    Phase.IDLE: "#b8bec7",
}
_FAILED, _GRID = "#d33f2f", "#d9dde3"
_INK, _PAPER = "#1f2630", "#fff"  # a chart has its own background, so it reads in any theme
WIDTH = 880


def ticks(most: float, least_step: float = 0.0) -> list[float]:
    """Return round numbers from 0 that reach `most`, in at most five steps."""
    most = max(most, 1e-40)
    unit = 10 ** math.floor(math.log10(most / 5))
    step = max(next(n * unit for n in (1, 2, 5, 10, 20) if n * unit * 5 >= most), least_step)
    return [n * step for n in range(max(math.ceil(most / step - 1e-9), 1) + 1)]


def svg(width: float, height: float, title: str, parts: list[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img" '
        f'width="{width}" height="{height}" '
        f'aria-label="{escape(title)}" font-family="sans-serif" font-size="14" fill="{_INK}">'
        f'<rect width="{width}" height="{height}" rx="6" fill="{_PAPER}"/>'
        f"{''.join(parts)}</svg>"
    )


def text(x: float, y: float, words: str, anchor: str = "start", more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {more}>{escape(words)}</text>'


def rule(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{_GRID}"/>'


def timeline(record: RunRecord) -> str:
    """Draw each node's phases in a row, with a mark above the rows for each checkpoint."""
    spans = [span for allocation in record.allocations for span in allocation.timeline()]
    rows = {node: row for row, node in enumerate(dict.fromkeys(span.node for span in spans))}
    began = record.allocations[0].asked_at
    whole_s = max(max(span.ended for span in spans) - began, 0.001)
    unit, unit_s = ("h", 3600) if whole_s > 18000 else ("min", 60) if whole_s > 300 else ("s", 1)
    left, right = 20 + 8 * min(max(map(len, rows)), 24), WIDTH - 20
    pitch = 26 if len(rows) <= 16 else 16
    bottom = 16 + pitch * len(rows)

    def x_of(at: float) -> float:
        return left + (right - left) * (at - began) / whole_s

    parts = []
    for tick in ticks(whole_s / unit_s):
        if (x := x_of(began + tick * unit_s)) <= right:
            parts += [rule(x, 12, x, bottom), text(x, bottom + 16, f"{tick:g} {unit}", "middle")]
    for node, row in rows.items():
        name = node if len(node) <= 24 else f"…{node[-23:]}"
        parts.append(text(left - 8, 18 + pitch * (row + 0.5), name, "end"))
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
    return svg(WIDTH, bottom + 24, "Each node's phases", parts)
