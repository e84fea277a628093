"""The report and the artifacts' text, from records whose figures are known."""

import dataclasses
import html.parser
import xml.etree.ElementTree as ElementTree
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from nodestage.control.plan import plan_training
from nodestage.errors import AttemptFailed
from nodestage.protocol.data_summary import SampleSheet, SheetSample
from nodestage.protocol.endings import AttemptStatus
from nodestage.protocol.events import StagingProgress
from nodestage.protocol.history import (
    EpochMetrics,
    OutputHistory,
    ReportedStraggler,
    StoredCheckpoint,
)
from nodestage.protocol.replies import StagedDataset
from nodestage.report import charts, curves, figures, page, summary
from nodestage.report.advice import advise
from nodestage.report.record import AllocationRecord, Phase, PhaseSpan, RunRecord
from nodestage.report.result import RunResult
from nodestage.spec import load_job

MARKUP = '<img src=x onerror="alert(1)"> ``` [a](b) {{ 7 * 7 }} &amp;'


def record_of(project, stage_s=2, **copy):
    """Nodes a:2,b:1 are held from second 10 to 110. They stage, start for 5 s, and train."""
    project.set(cluster={"nodes": "a:2,b:1"}, output="out").dataset("source")
    job = load_job(str(project.set(train={"dataset": "data"}).file), training=True)
    request = plan_training(job).request
    allocation = AllocationRecord(
        RunResult(request.job), True, True, asked_at=0, granted_at=10, attempt=1
    )
    allocation.first_step_at, allocation.ended_at, allocation.status = (
        15 + stage_s,
        110,
        AttemptStatus.COMPLETED,
    )
    for node in "ab":
        allocation.spans += [
            PhaseSpan(node, Phase.STAGE, 10, 10 + stage_s),
            PhaseSpan(node, Phase.TRAIN, 10 + stage_s, 108),
        ]
        allocation.result.probes[node] = SimpleNamespace(nvme=node == "a")
        sizes = {"files": 10, "bytes": 10**9, "origin_bytes": 5 * 10**8, "peer_bytes": 5 * 10**8}
        allocation.result.datasets[node]["data"] = StagedDataset(
            "path", **sizes | copy, seconds=stage_s, fingerprint="", digest="", share=None
        )
    metrics = [EpochMetrics(n, loss=2 / n, val_top1=n / 4, data_wait=0.01) for n in (1, 2)]
    return RunRecord(job, [allocation], request.secrets.values(), OutputHistory(metrics))


class Parsed(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_every_second_of_every_rank_is_accounted_for(project):
    record = record_of(project)
    assert figures.rank_seconds(record) == {
        Phase.STAGE: 6,
        Phase.START: 15,
        Phase.TRAIN: 273,
        Phase.IDLE: 6,
    }
    assert [figures.headlines(record)[key] for key in ("Goodput", "Queue")] == ["91%", "10.0 s"]
    assert advise(record) == []


def test_advice_follows_the_figures_with_the_greatest_gain_first(project):
    record = record_of(project, stage_s=60, files=10**6, origin_bytes=10**9, peer_bytes=0)
    straggler = ReportedStraggler(2, "b", "data", slower_by=0.25)
    record.history.metrics[-1] = EpochMetrics(2, data_wait=0.4, straggler=straggler)
    staging, waiting, straggling, small, reread = advise(record)
    assert staging.startswith("Staging took 1 min 0 s, 60% of the ranks' time")
    assert "40% of each step" in waiting and "not NVMe on b:" in waiting
    assert straggling.startswith("Rank 2 on b was 25% slower")
    assert "1,000,000 files" in small and "2.0 times over" in reread
    (warm,) = advise(record_of(project, stage_s=60, origin_bytes=0, peer_bytes=0))
    assert "`immutable: true`" in warm


def test_no_cache_is_promised_where_scratch_does_not_last(project):
    record = record_of(project, stage_s=60)
    assert "finds the data cached" in advise(record)[0]
    result = record.allocations[0].result
    result.job = dataclasses.replace(result.job, scratch_lasts=False)
    assert "Scratch ends with each allocation" in advise(record)[0]


def test_work_after_the_last_checkpoint_counts_as_lost(project):
    record, broken = record_of(project), record_of(project).allocations[0]
    broken.error, broken.save_s = "it crashed", 2.0
    resumed = record.allocations[0]
    resumed.saved_at, resumed.ran_s = 68, dict.fromkeys("ab", 93)
    record.allocations.insert(0, broken)
    spent = figures.rank_seconds(record)
    assert (spent[Phase.LOST], spent[Phase.RESTORE], sum(spent.values())) == (120, 9, 600)
    assert figures.headlines(record)["Goodput"] == "71%"
    (advice,) = advise(record)
    assert advice.startswith("Failures threw away 40.0 s") and "save about every 27.0 s" in advice


def test_users_text_stays_text_and_secrets_stay_out(project):
    secrets = [f"hidden-value-{n}" for n in range(4)]
    project.set(name=MARKUP, train={"env": {"HF_TOKEN": secrets[0], "PLAIN": secrets[1]}})
    source = f"https://user:{secrets[2]}@127.0.0.1/x.tar"
    project.dataset(source, "env", storage_options={"headers": {"X-Plain": secrets[3]}})
    record = record_of(project)
    record.allocations[0].end(AttemptFailed(f"{MARKUP} {secrets[0]} \udcff"))
    record.allocations[0].checkpoints.append((50, MARKUP))
    record.history.checkpoints.append(StoredCheckpoint(MARKUP, attempt=1, bytes=1, url=MARKUP))
    record.history.metrics[0] = EpochMetrics(1, loss=float("nan"))
    artifacts = (
        summary.results(record)
        + "\n\n"
        + summary.failure(record.scrub(record.allocations[0].error))
    )
    for text in (page.render(record), MarkdownIt().render(artifacts)):
        parsed = Parsed(text.encode().decode())
        assert MARKUP in parsed.text and not any(secret in text for secret in secrets)
        assert not parsed.tags & {"img", "a", "script", "link"}
        assert not parsed.attributes & {"src", "href", "onerror"}
    assert "source: https://127.0.0.1/x.tar" in page.render(record)
    assert "nan" not in ElementTree.tostring(ElementTree.fromstring(curves.chart(record))).decode()


def test_the_sheet_shows_each_label_as_text(project):
    record = record_of(project)
    sheet = SampleSheet(1, [MARKUP], [SheetSample(MARKUP, f"label {MARKUP}", f"AAAA{MARKUP}")])
    record.history = dataclasses.replace(record.history, sheet=sheet)
    parsed = Parsed(shown := page.render(record))
    assert shown.count('<img src="data:image/png;base64,AAAA') == shown.count("<img") == 1
    assert f"label {MARKUP}" in parsed.text and "onerror" not in parsed.attributes


def test_progress_is_the_mean_over_the_nodes(project):
    allocation = (record := record_of(project)).allocations[0]
    del allocation.result.datasets["b"]["data"]
    allocation.add_event("b", StagingProgress("data", done=1, total=2))
    assert figures.progress(record) == {"staging data": (0.75, "`data` is ready on 1 of 2 nodes")}


@given(st.floats(1e-6, 1e12))
def test_an_axis_reaches_its_greatest_value_in_a_few_steps(most):
    ticks = charts.ticks(most)
    assert ticks[0] == 0 and 2 <= len(ticks) <= 6
    assert ticks[-2] < most and (most <= ticks[-1] or most == pytest.approx(ticks[-1]))
