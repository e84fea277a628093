"""What is resumed from, committed and kept when `output` or the node's disk misbehaves."""

import dataclasses
import errno
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace as Fake

import pytest

from nodestage.errors import NodestageError, TransientError
from nodestage.node.cache.scratch import Scratch
from nodestage.node.checkpoints import claim, committer, undelivered
from nodestage.node.checkpoints.local_copies import LocalCopies
from nodestage.node.checkpoints.scanner import stamp_of
from nodestage.node.checkpoints.snapshots import Snapshotter
from nodestage.node.checkpoints.uploader import Uploader
from nodestage.output.folder import Output
from nodestage.output.records import HeartbeatRecord
from nodestage.protocol.attempt import AttemptResult
from nodestage.protocol.checkpoints import (
    CheckpointOrder,
    CommitFile,
    FolderOrder,
    SnapshotPlan,
    UndeliveredNote,
)
from nodestage.protocol.endings import AttemptStatus
from nodestage.protocol.job import Location
from nodestage.protocol.timing import Timing
from nodestage.system.checksums import crc32_of
from nodestage.system.redaction import Scrubber, public_url, url_secrets
from support import read_tree, wait_for, write_tree
from support.inline import stage_inline
from support.records import claim_record, commit_of


@pytest.fixture
def output(tmp_path):
    return Output(Location(str(tmp_path / "out")))


@pytest.fixture
def journal():
    said = []
    notice = lambda text, **_: said.append(text)  # noqa: E731
    return Fake(said=said, notice=notice, emit=lambda *_, **__: None, scrubber=Scrubber([]))


def test_a_commit_s_error_outlasts_the_heartbeats_and_a_prune_s_is_none(output, journal):
    output.timing = Timing().scaled(0.01)
    seen = []

    def commit(record):
        seen.append(writer.error)
        if len(seen) == 1:
            raise TransientError("busy")

    def refuse(_):
        raise NodestageError("no right to delete")

    output.commit, output.remove_checkpoint = commit, refuse
    writer = committer.Committer(
        output, claim.Claimed(1, commits=[commit_of(1, "c-1")]), 1, journal
    )
    writer.request("key", commit_of(2, "c-2"))
    wait_for(lambda: "no right to delete" in journal.said)
    assert (seen[1].message, writer.error) == ("busy", None)
    writer.close()


def test_of_two_that_wait_out_a_dead_attempt_the_second_is_refused(output, journal):
    def wait(_):
        """Time passes, in which attempt 1 ends and the rival's begins and beats."""
        output.write_result(1, AttemptResult(AttemptStatus.FAILED))
        output.create_claim(2, claim_record(started_at=9e9))
        output.write_heartbeat(2, HeartbeatRecord(9e9 + len(journal.said)))

    output.create_claim(1, claim_record(started_at=9e9))
    with pytest.raises(NodestageError, match="being written by another run on h"):
        claim.history_once_free(output, None, "here", journal, Fake(wait=wait))


@pytest.mark.parametrize("honoured", [True, False])
def test_a_store_that_ignores_the_condition_is_warned_of(output, journal, honoured):
    if not honoured:
        output.store.create = lambda path, content: not output.store.put(path, content)
    history = claim.history_once_free(output, None, "here", journal, threading.Event())
    claim.claim_attempt(output, history, {}, "here", "run", journal)
    assert ("no exclusive create" in str(journal.said)) != honoured


def test_logs_that_come_late_do_not_hold_up_a_job_that_started_over(output):
    root = write_tree(Path(output.store.url), {"logs/0001/a": "1", "metrics.jsonl": "old"})
    output.set_aside(2)
    write_tree(root, {"logs/0001/b": "2", "metrics.jsonl": "new"})
    output.set_aside(2)
    earlier = {"logs/0001/a": b"1", "logs/0001/b": b"2", "metrics.jsonl": b"old"}
    assert read_tree(root) == {
        "metrics.jsonl": b"new",
        **{f"earlier/before-0002/{path}": content for path, content in earlier.items()},
    }


@pytest.mark.parametrize(("scheme", "cut_short"), [("file://", "f"), ("", f".{'0' * 32}.tmp")])
def test_half_an_upload_is_not_taken_for_the_file(tmp_path, scheme, cut_short):
    stored = write_tree(tmp_path / "out/checkpoints/0001-000001/c", {cut_short: "ha"})
    snapshot = write_tree(tmp_path / "node/0001-000001", {"c/f": "half and half"})
    files = [CommitFile("c/f", 13, crc32_of(snapshot / "c/f"))]
    commit = dataclasses.replace(commit_of(1, "c"), files=files)
    undelivered.write_note(snapshot, UndeliveredNote(commit, ["c/f"], None))
    output = Output(Location(f"{scheme}{tmp_path}/out"))
    assert undelivered.deliver(snapshot.parent, output, Scrubber([])).kept == {}
    assert read_tree(stored) == {"f": b"half and half"}


def test_a_snapshot_with_no_room_takes_none_and_follows_once_the_ranks_end(
    tmp_path, output, journal, monkeypatch
):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Fake(free=2))
    folder = write_tree(tmp_path / "checkpoints", {"c": "abc"})
    snapshotter = Snapshotter(folder, tmp_path / "aside", move=False)
    uploader = Uploader(tmp_path / "outbox/job", output, journal, LocalCopies(tmp_path / "kept"))
    uploader.snapshotter = snapshotter
    plan = SnapshotPlan({"c": ("c", stamp_of((folder / "c").stat()))})
    uploader.follow(FolderOrder(checkpoints=[CheckpointOrder("1", plan)]))
    assert "it needs 3 B, and 2 B is free" in wait_for(lambda: journal.said)[0]
    assert list(read_tree(tmp_path)) == ["checkpoints/c"]
    snapshotter.writers_ended = True
    wait_for(lambda: uploader.snapshots)
    assert [read_tree(path) for path in uploader.close()] == [{"c": b"abc"}]


def test_a_run_that_filled_the_disk_is_removed_and_its_outbox_kept(tmp_path, monkeypatch):
    scratch, mkdir = Scratch(str(tmp_path)), Path.mkdir
    run = write_tree(scratch.runs / "dead", {"code/huge": "x", "outbox/job/0001-000001/c": "1"})

    def mkdir_if_room(path, **options):
        if (run / "code/huge").exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        mkdir(path, **options)

    monkeypatch.setattr(Path, "mkdir", mkdir_if_room)
    assert scratch.remove_dead_runs() == ["dead"]
    assert read_tree(scratch.undelivered) == {"job/0001-000001/c": b"1"}


def test_a_dataset_that_does_not_fit_is_offered_partition(project):
    project.set(cluster={"cache_limit": 1000})
    project.dataset(write_tree(project.folder / "source", {"f": bytes(100_000)}))
    with pytest.raises(NodestageError, match=r"needs .*`placement: partition`"):
        stage_inline(project)


@pytest.mark.parametrize("login", ["ghp_planted@", "ghp_planted:@"])
def test_a_token_in_a_user_s_place_is_a_secret(login):
    url = f"https://{login}host/x.tar"
    assert public_url(url) == "https://host/x.tar" and "ghp_planted" in url_secrets(url)
    assert public_url("abfs://container@account/x") == "abfs://container@account/x"
