"""The HTML report: one file, with no script and nothing to fetch."""

from __future__ import annotations

import importlib.metadata
import platform
import time
from pathlib import Path
from typing import Any

import jinja2
import yaml
from markupsafe import Markup

import nodestage
from nodestage.protocol.codec import Json
from nodestage.report import charts, figures
from nodestage.report.advice import advise
from nodestage.report.record import RunRecord
from nodestage.spec import Job
from nodestage.spec.cluster import KINDS_READING
from nodestage.spec.recipe import RecipeKeys
from nodestage.system.redaction import MASK, public_url
from nodestage.system.units import format_duration

_PHASE_NAMES = {
    "train": "Training",
    "stage": "Staging",
    "start": "Starting the trainer",
    "checkpoint": "Draining the last checkpoint",
    "idle": "Probing, waiting for other nodes, cleaning",
}
# Anything may stand in these, so they are masked whatever it looks like.
_FREE_FORM = (
    *("env", "storage_options", "output_options"),
    *("setup", "pod", "ssh_options", "sbatch_args", "container_args"),
)


def render(story: RunRecord) -> str:
    def shown(value: Any) -> Any:
        return value if isinstance(value, Markup) else story.scrub(str(value))

    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, finalize=shown)
    template = pages.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    first, last = story.legs[0], story.legs[-1]
    curves = charts.curves(story)
    spans = [span for leg in story.legs for span in leg.phases()]
    phases = {span.phase for span in spans}
    return template.render(
        name=story.job.name,
        last=last,
        began=time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(first.asked_at)),
        adopted=any(leg.adopted for leg in story.legs),
        headlines=figures.headlines(story),
        notes=(last.report.training or {}).get("notes", []),
        timeline=Markup(charts.timeline(story)),
        colours={phase: colour for phase, colour in charts.COLOURS.items() if phase in phases},
        any_committed=any(leg.checkpoints for leg in story.legs),
        any_cut_short=any(span.failed for span in spans),
        staging=figures.staging_rows(story),
        curves=curves and Markup(curves),
        ranks=figures.rank_rows(story),
        committed_colour=charts.COLOURS["checkpoint"],
        time_title=figures.time_title(story),
        time_spent=_time_spent(story),
        checkpoints=figures.checkpoint_rows(story),
        more_checkpoints=story.stored.get("more_checkpoints", 0),
        attempts=_attempt_rows(story),
        job=yaml.safe_dump(_resolved(story.job), sort_keys=False, allow_unicode=True),
        versions=_versions(story),
        advice=advise(story),
    )


def _time_spent(story: RunRecord) -> list[Json]:
    spent = figures.rank_seconds(story)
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


def _attempt_rows(story: RunRecord) -> list[figures.Row]:
    """This run's as the flow saw them, and earlier runs' as `output` has them."""
    ends = {each["attempt"]: each for each in story.stored.get("attempts", [])}
    rows = {n: (end["status"], end["error"]) for n, end in ends.items()}
    ours = {leg.attempt: (leg.status, leg.error) for leg in story.legs if leg.trained}
    rows |= ours
    return [
        {
            "Attempt": str(number),
            "Run": "this" if number in ours else "earlier",
            "End": status,
            "Cause": error,
        }
        for number, (status, error) in sorted(rows.items())
    ]


def _resolved(job: Job) -> Json:
    """With the defaults filled in, and without the keys that this job has no use for."""
    unread = [block for block, kinds in KINDS_READING.items() if job.cluster.kind not in kinds]
    unused = {"cluster": {key for block in unread for key in block.model_fields}}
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


def _versions(story: RunRecord) -> list[figures.Row]:
    here = {
        "nodestage": nodestage.__version__,
        "prefect": importlib.metadata.version("prefect"),
        "python": platform.python_version(),
    }
    places = {"The flow": here, "The nodes": story.stored.get("versions", {})}
    return [
        {"Where": place, "Versions": ", ".join(f"{n} {v}" for n, v in versions.items())}
        for place, versions in places.items()
        if versions
    ]
