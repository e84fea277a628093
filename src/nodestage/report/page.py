"""The HTML report: one file, with no script and nothing to fetch."""

from __future__ import annotations

import enum
import importlib.metadata
import platform
import time
from pathlib import Path
from typing import Any

import jinja2
import yaml
from markupsafe import Markup, escape

import nodestage
from nodestage.protocol.codec import Json
from nodestage.protocol.data_summary import SheetSample
from nodestage.report import charts, figures
from nodestage.report.advice import advise
from nodestage.report.record import Phase, RunRecord
from nodestage.spec import Job
from nodestage.spec.recipe import RecipeKeys
from nodestage.system.redaction import MASK, public_url
from nodestage.system.units import format_duration

_PHASE_NAMES = {
    Phase.TRAIN: "Training",
    Phase.STAGE: "Staging",
    Phase.START: "Starting the trainer",
    Phase.CHECKPOINT: "Uploading the last checkpoint",
    Phase.IDLE: "Probing, waiting for other nodes, cleaning",
}
# Anything may stand in these, so they are masked whatever it looks like.
_FREE_FORM = (
    *("env", "storage_options", "output_options"),
    *("setup", "pod", "ssh_options", "sbatch_args", "container_args"),
)


def render(record: RunRecord) -> str:
    def shown(value: Any) -> Any:
        if isinstance(value, Markup):
            return value
        return record.scrub(str(value.value if isinstance(value, enum.Enum) else value))

    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, finalize=shown)
    template = pages.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    first, last = record.allocations[0], record.allocations[-1]
    curves, sheet = charts.curves(record), record.history.sheet
    spans = [span for allocation in record.allocations for span in allocation.timeline()]
    phases = {span.phase for span in spans}
    return template.render(
        name=record.job.name,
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
        curves=curves and Markup(curves),
        ranks=figures.rank_rows(record),
        committed_colour=charts.COLOURS[Phase.CHECKPOINT],
        time_title=figures.time_title(record),
        time_spent=_time_spent(record),
        checkpoints=figures.checkpoint_rows(record),
        more_checkpoints=record.history.more_checkpoints,
        attempts=_attempt_rows(record),
        job=yaml.safe_dump(_resolved(record.job), sort_keys=False, allow_unicode=True),
        versions=_versions(record),
        advice=advise(record),
    )


def _picture(sample: SheetSample) -> Markup:
    """Return the image's URL, escaped. It is not searched for secrets, which would damage it."""
    return escape(f"data:image/png;base64,{sample.png_base64}")


def _time_spent(record: RunRecord) -> list[figures.Row]:
    spent = figures.rank_seconds(record)
    return [
        {
            "name": name,
            "colour": charts.COLOURS[phase],
            "time": format_duration(spent[phase]),
            "share": f"{spent[phase] / sum(spent.values()):.1%}",
        }
        for phase, name in _PHASE_NAMES.items()
        if phase in spent
    ]


def _attempt_rows(record: RunRecord) -> list[figures.Row]:
    """List this run's attempts as the flow saw them, and earlier ones as `output` has them."""
    stored = {each.attempt: (each.status, each.error) for each in record.history.attempts}
    ours = {
        each.attempt: (each.status or "running", each.error)
        for each in record.allocations
        if each.attempt and each.trained
    }
    return [
        {
            "Attempt": str(number),
            "Run": "this" if number in ours else "earlier",
            "End": status,
            "Cause": error,
        }
        for number, (status, error) in sorted((stored | ours).items())
    ]


def _resolved(job: Job) -> Json:
    """Return the job with its defaults, and without the keys that do not apply to it."""
    unused = {"cluster": job.cluster.unread_keys}
    if job.train and job.train.command:
        unused["train"] = set(RecipeKeys.model_fields)
    resolved: Json = _masked(job.model_dump(mode="json", exclude=unused, warnings=False))
    return resolved


def _masked(value: Any, key: str = "") -> Any:
    if key in _FREE_FORM:
        return dict.fromkeys(value, MASK) if isinstance(value, dict) else MASK
    if isinstance(value, dict):
        named = key in ("datasets", "nodes", "claims")  # by the user, who may call one `env`
        kept = {k: v for k, v in value.items() if named or v not in (None, [], {})}
        inner = {k: _masked(v, "" if named else k) for k, v in kept.items()}
        return {k: v for k, v in inner.items() if v != {}}
    if isinstance(value, list):
        return [_masked(item) for item in value]
    return public_url(value) if isinstance(value, str) else value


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
