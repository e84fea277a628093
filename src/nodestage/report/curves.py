"""The line charts of what the ranks have logged, and of the GPUs' use."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from nodestage.protocol.curves import Points
from nodestage.report import figures
from nodestage.report.charts import WIDTH, rule, svg, text, ticks
from nodestage.report.plain import by_importance
from nodestage.report.record import RunRecord

_PANEL_WIDTH, _PANEL_HEIGHT = WIDTH // 2, 270
_MOST_PANELS, _MOST_POINTS, _LONGEST_LABEL = 8, 200, 15
_COLOURS = ("#0072b2", "#d55e00", "#00805d")
_SPLIT = re.compile(r"(train(ing)?|val(id|idation)?|eval|test|step|speed)[/_](?P<metric>.+)")


def _percent(value: float) -> str:
    return f"{100 * value:.3g}%"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.4g}"


@dataclass(frozen=True)
class Panel:
    title: str
    axis: str
    lines: dict[str, Points]  # by label
    write: Callable[[float], str] = _number


_OF_THE_TRAINER: list[tuple[str, Callable[[float], str], dict[str, str]]] = [
    ("Loss", _number, {"loss": "training", "val_loss": "validation"}),
    ("Accuracy", _percent, {"val_top1": "top-1", "val_top5": "top-5"}),
    ("Images/s", _number, {"images_per_s": ""}),
    ("Data wait", _percent, {"data_wait": ""}),
]


def chart(record: RunRecord) -> str | None:
    """Draw the panels that have values, two to a row."""
    logged = _by_epoch(record) if record.history.metrics else _by_step(record)
    panels = [*[*logged][:_MOST_PANELS], *_of_gpus(record)]
    parts = [
        f'<g transform="translate({n % 2 * _PANEL_WIDTH} {n // 2 * _PANEL_HEIGHT})">'
        f"{''.join(_draw(panel))}</g>"
        for n, panel in enumerate(panels)
    ]
    height = math.ceil(len(panels) / 2) * _PANEL_HEIGHT
    return svg(WIDTH if panels[1:] else _PANEL_WIDTH, height, "Curves", parts) if parts else None


def _by_epoch(record: RunRecord) -> Iterator[Panel]:
    for title, write, labels in _OF_THE_TRAINER:
        lines = {label: figures.series(record, key) for key, label in labels.items()}
        if lines := {label: points for label, points in lines.items() if points}:
            yield Panel(title, "epoch", lines, write)


def _by_step(record: RunRecord) -> Iterator[Panel]:
    """Put a metric's splits, such as `train/loss` and `eval_loss`, in one panel."""
    series, metrics = record.curves.series, dict[str, dict[str, Points]]()
    for name in by_importance(series):
        metric = found["metric"] if (found := _SPLIT.fullmatch(name)) else name
        if len(metrics.get(metric, ())) == len(_COLOURS):
            metric = name
        metrics.setdefault(metric, {})[name] = series[name]
    # A single value, such as a run's total time, is no curve.
    curves = [m for m in metrics if any(len(points) > 1 for points in metrics[m].values())]
    for metric in curves or metrics:
        yield Panel(metric, "step", metrics[metric])


def _of_gpus(record: RunRecord) -> Iterator[Panel]:
    seen = [sample for each in record.allocations for sample in each.gpus.copy().items()]
    kept = seen[:: len(seen) // _MOST_POINTS + 1]
    at = [((second - seen[0][0]) / 60, gpus) for second, gpus in kept]
    if busy := [(minute, gpus) for minute, gpus in at if gpus.count]:
        lines = {
            "mean": [(minute, gpus.total_utilisation / gpus.count) for minute, gpus in busy],
            "lowest": [(minute, gpus.least_utilisation) for minute, gpus in busy],
        }
        yield Panel("GPU utilisation", "minutes", lines, _percent)
    if full := [(minute, gpus.most_memory) for minute, gpus in at if gpus.most_memory is not None]:
        yield Panel("GPU memory", "minutes", {"fullest": full}, _percent)


def axis(values: list[float], least_step: float = 0.0) -> list[float]:
    """Return round numbers that span the values, and 0 too unless that would flatten them."""
    low, high = min(values), max(values)
    if low >= 0 and (low < high / 2 or high - low <= high * 1e-3):
        return ticks(high or 1, least_step)
    high = high if high - low > abs(low) * 1e-3 else 0
    step = ticks(high - low, least_step)[1]
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _draw(panel: Panel) -> Iterator[str]:
    left, right, top, bottom = 72, _PANEL_WIDTH - 30, 60, _PANEL_HEIGHT - 48
    everything = [point for points in panel.lines.values() for point in points]
    xs, ys = axis([0, *(x for x, _ in everything)], 1), axis([y for _, y in everything])

    def at(x: float, y: float) -> tuple[float, float]:
        across, up = (x - xs[0]) / (xs[-1] - xs[0]), (y - ys[0]) / (ys[-1] - ys[0])
        return left + (right - left) * across, bottom - (bottom - top) * up

    yield text(16, 24, panel.title[-40:], more='font-weight="bold" font-size="16"')
    yield text((left + right) / 2, bottom + 38, panel.axis, "middle")
    for x in xs:
        yield text(at(x, 0)[0], bottom + 19, _number(x), "middle")
    for y in ys:
        height = at(0, y)[1]
        yield rule(left, height, right, height)
        yield text(left - 8, height + 5, panel.write(y), "end")
    for number, (label, points) in enumerate(panel.lines.items()):
        colour, spots = _COLOURS[number], [at(*point) for point in points]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in spots)
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2.5"/>'
        for x, y in spots if len(spots) <= 40 else spots[-1:]:
            yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>'
        split = label.removesuffix(panel.title).rstrip("/_")[-_LONGEST_LABEL:]
        key_at = 16 + number * (_PANEL_WIDTH - 16) // max(len(panel.lines), 2)
        yield f'<circle cx="{key_at + 5}" cy="40" r="5" fill="{colour}"/>'
        yield text(key_at + 15, 45, f"{split} {panel.write(points[-1][1])}".strip())
