"""The HTML report: one file, with no script and nothing to fetch."""

from __future__ import annotations

import enum
import importlib.metadata
import platform
import re
import time
from pathlib import Path
from typing import Any

import jinja2
import yaml
from markupsafe import Markup, escape

import nodestage
from nodestage.control.allocation import Allocation
from nodestage.errors import NodeLost
from nodestage.protocol import steps
from nodestage.protocol.data_summary import SheetSample
from nodestage.report import charts, curves, figures
from nodestage.report.advice import advise
from nodestage.report.record import Phase, RunRecord
from nodestage.spec import Job
from nodestage.spec.recipe import RecipeKeys
from nodestage.system.redaction import MASK, public_url

_URL = re.compile(r"\w+://.*", re.DOTALL)  # it may follow an option, as in `train.requirements`
# Anything may stand in these, so they are masked whatever it looks like.
_FREE_FORM = (
    *("env", "storage_options", "output_options"),
    *("setup", "pod", "ssh_options", "sbatch_args", "container_args"),
)


def store_report(record: RunRecord, allocation: Allocation) -> str:
    """Read the job's history into the record, and have a node store the page. Return its URL."""
    if not (allocation.reachable and record.attempt):
        raise NodeLost("no node is left to write it.")
    node, last = allocation.reachable[0], record.allocations[-1]
    record.history = allocation.ask(node, steps.ReadHistory(record.attempt))
    if record.history.curves.series:
        last.curves = record.history.curves
    last.result.metrics = record.curves.last_values
    url = record.history.report  # a finished job keeps the one that it has
    if not url or any(each.trained for each in record.allocations):
        url = allocation.ask(node, steps.WriteReport(record.attempt, render(record)))
    last.result.report_url = record.report_url = url
    return url


def render(record: RunRecord) -> str:
    def shown(value: Any) -> Any:
        if isinstance(value, Markup):
            return value
        return record.scrub(str(value.value if isinstance(value, enum.Enum) else value))

    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, finalize=shown)
    template = pages.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    first, last = record.allocations[0], record.allocations[-1]
    chart, sheet = curves.chart(record), record.history.sheet
    spans = [span for allocation in record.allocations for span in allocation.timeline()]
    phases = {span.phase for span in spans}
    return template.render(
        name=record.job.title,
        status=last.status or "running",
        error=last.error,
        began=time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(first.asked_at)),
        adopted=any(allocation.adopted for allocation in record.allocations),
        headlines=figures.headlines(record),
        notes=(last.result.training or {}).get("notes", []),
        timeline=Markup(charts.timeline(record)),
        colours={phase: colour for phase, colour in charts.COLOURS.items() if phase in phases},
        any_committed=any(allocation.checkpoints for allocation in record.allocations),
        any_cut_short=any(span.failed for span in spans),
        staging=figures.staging_rows(record),
        sheet=sheet,
        pictures=[_picture(sample) for sample in sheet.samples] if sheet else [],
        curves=chart and Markup(chart),
        metrics=figures.metric_rows(record),
        ranks=figures.rank_rows(record),
        committed_colour=charts.COLOURS[Phase.CHECKPOINT],
        time_title=figures.time_title(record),
        time_spent=[
            row | {"colour": charts.COLOURS[p]} for p, row in figures.time_rows(record).items()
        ],
        checkpoints=figures.checkpoint_rows(record),
        more_checkpoints=record.history.more_checkpoints,
        attempts=figures.attempt_rows(record),
        job=resolved_job(record.job),
        versions=_versions(record),
        advice=advise(record),
    )


def _picture(sample: SheetSample) -> Markup:
    """Return the image's URL, escaped. It is not searched for secrets, which would damage it."""
    return escape(f"data:image/png;base64,{sample.png_base64}")


def resolved_job(job: Job) -> str:
    """Return the job as YAML, with its defaults, and without the keys that do not apply to it."""
    unused = {"cluster": job.cluster.unread_keys}
    if job.train and job.train.command:
        unused["train"] = set(RecipeKeys.model_fields)
    resolved = _masked(job.model_dump(mode="json", exclude=unused, warnings=False))
    return yaml.safe_dump(resolved, sort_keys=False, allow_unicode=True)


def _masked(value: Any, key: str = "") -> Any:
    if key in _FREE_FORM:
        return dict.fromkeys(value, MASK) if isinstance(value, dict) else MASK
    if isinstance(value, dict):
        named = key in (
            "datasets",
            "nodes",
            "claims",
            "params",
        )  # by the user, who may call one `env`
        kept = {k: v for k, v in value.items() if named or v not in (None, [], {})}
        inner = {k: _masked(v, "" if named else k) for k, v in kept.items()}
        return {k: v for k, v in inner.items() if v != {}}
    if isinstance(value, list):
        return [_masked(item) for item in value]
    return _URL.sub(lambda url: public_url(url[0]), value) if isinstance(value, str) else value


def _versions(record: RunRecord) -> list[figures.Row]:
    here = {
        "nodestage": nodestage.__version__,
        "prefect": importlib.metadata.version("prefect"),
        "python": platform.python_version(),
    }
    places = {"The flow": here, "The nodes": record.history.versions}
    return [
        {"Where": place, "Versions": ", ".join(f"{n} {v}" for n, v in versions.items())}
        for place, versions in places.items()
        if versions
    ]
