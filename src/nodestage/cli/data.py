"""`nodestage data`: what the built-in trainer finds in a job's datasets, with no GPU held."""

from __future__ import annotations

from argparse import Namespace

from nodestage.cli import text
from nodestage.cli.jobs import allocated, read_job
from nodestage.cli.text import Outcome, tell
from nodestage.control.allocation import Allocation
from nodestage.control.network import connect_nodes
from nodestage.control.plan import plan_upkeep, recipe_of
from nodestage.errors import JobError, NodestageError
from nodestage.protocol import steps
from nodestage.protocol.codec import encode
from nodestage.protocol.data_summary import DataSummary, UnusableImages

_MOST_CLASSES = 200  # in the text; the JSON has all
_MOST_NAMED = 20


def data(args: Namespace) -> Outcome:
    job = read_job(args, training=True)
    if not job.train or job.train.command:
        raise JobError(
            f"{args.job}: train.command: your script reads the data, so there is nothing to show. "
            "`nodestage data` is for jobs of the built-in trainer."
        )
    recipe = recipe_of(job, job.train)
    with allocated(plan_upkeep(job, "data")) as allocation:
        _stage(allocation)
        tell("indexing")
        findings = allocation.ask_all(lambda _: steps.IndexData(recipe))
        tell("checking images")
        replies = allocation.ask_all(lambda n: steps.SummarizeData(recipe, findings, first=not n))
        allocation.ask_all(lambda _: steps.Clean(drop=True))
    summary = replies[0].summary
    examples = [line for reply in replies for line in reply.unusable.examples]
    unusable = UnusableImages(sum(r.unusable.count for r in replies), examples[:_MOST_NAMED])
    problems = [summary.refusal] if summary.refusal else []
    if unusable.count and job.train.bad_images == "fail":
        problems.append(
            f"{unusable.count:,} image(s) cannot be used, such as: {examples[0]}. Mend or remove "
            "them in the source, or leave them out with `train.bad_images: skip`."
        )
    fields = encode(summary) | {"unusable": encode(unusable)}
    del fields["refusal"]
    return text.completed_unless(problems, **fields), _describe(summary, unusable)


def _stage(allocation: Allocation) -> None:
    allocation.ask_all(lambda _: steps.Probe())
    connect_nodes(allocation, strict=False)

    def stage(name: str) -> None:
        tell(f"staging {name}")
        copies = allocation.ask_all(lambda _: steps.Stage(name))
        if any(copy and copy.stream and not copy.stream.is_whole for copy in copies):
            raise NodestageError(
                f"{name} does not fit on every node, and this command reads a whole copy. Choose "
                f"a part of it with `--set datasets.{name}.include=PATTERN`."
            )

    for name in allocation.plan.job.datasets:
        stage(name)


def _describe(summary: DataSummary, unusable: UnusableImages) -> str:
    named = {"train": summary.train, "val": summary.val}
    rows = [
        [name, f"{split.samples:,}", split.where, split.layout] if split else [name, "0", "", ""]
        for name, split in named.items()
    ]
    parts = [text.table(["SPLIT", "SAMPLES", "WHERE", "READ AS"], rows)]
    splits = {name.upper(): split for name, split in named.items() if split}
    rows = [
        [_printable(name), *(f"{split.per_class[n]:,}" for split in splits.values())]
        for n, name in enumerate(summary.classes[:_MOST_CLASSES])
    ]
    parts.append(text.table([f"CLASS ({len(summary.classes):,})", *splits], rows))
    if (more := len(summary.classes) - _MOST_CLASSES) > 0:
        parts[-1] += f"\nand {more:,} more, which --json lists"
    rows = [[f"{f.count:,}", f.reason, _printable(f.example)] for f in summary.left_out]
    parts.append(
        text.table(["LEFT OUT", "WHY", "SUCH AS"], rows) if rows else "Every file is used."
    )
    if unusable.count:
        lines = "".join(f"\n  {_printable(line)}" for line in unusable.examples)
        parts.append(f"{unusable.count:,} image(s) cannot be used:{lines}")
    if summary.notes:
        parts.append("\n".join(f"note: {_printable(note)}" for note in summary.notes))
    return "\n\n".join(parts)


def _printable(name: str) -> str:
    """Quote a name that has characters which a terminal would hide or obey."""
    return name if name.isprintable() else repr(name)
