"""`0.1.0/` is what that release wrote for its job.yaml, whose first attempt saves and then fails.

Never edit it. When a format changes, add the new release's sample beside it.
"""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from nodestage import NodestageError
from nodestage.clusters.base import Handle
from nodestage.node.cache.entry import Entry
from nodestage.node.transfer.manifest import Manifest
from nodestage.output.folder import Output
from nodestage.protocol.job import Continuation, Location, ResolvedJob
from nodestage.protocol.steps import VerifyCache

SAMPLE = Path(__file__).with_name("0.1.0")


@pytest.fixture
def released(project):
    """The sample in place. Its sources are gone, so only the cache has the data."""
    shutil.copytree(SAMPLE, project.folder, dirs_exist_ok=True)
    ours = project.scratch / f"a/nodestage-{os.geteuid()}"
    ours.mkdir(parents=True)
    (project.folder / "cache").rename(ours / "datasets")
    project.output = project.folder / "output"
    return project


def test_the_job_resumes_from_its_checkpoint_on_its_cached_data(released, api):
    copies = released.train()["nodes"][0]["datasets"].values()
    assert [(copy["files"], copy["origin_bytes"]) for copy in copies] == [(2, 0), (2, 0)]
    second = released.output / "checkpoints/0002-000001/second"
    assert second.read_text() == "saved by 0.1.0\nmeow\n"


def test_the_cache_s_checksums_still_hold(released):
    (released.cache_entries()[1] / "data/classes.txt").write_text("dogs\n")
    found = released.step(VerifyCache()).entries
    assert [entry.damaged for entry in found] == [[], ["classes.txt"]]


def test_the_manifests_open():
    manifests = [Manifest.stored_at(Entry(f).manifest) for f in sorted(SAMPLE.glob("cache/*"))]
    listed = [[file.path for file in manifest.listed()] for manifest in manifests]
    assert listed == [["cats/1.txt", "classes.txt"], [""]]  # the archive is the source itself


def test_a_live_job_would_be_adopted():
    """That takes the same digest as its allocation's record has."""
    handle = Handle.from_json(json.loads((SAMPLE / "allocation.json").read_text()))
    job = ResolvedJob.from_json(json.loads((SAMPLE / "job.json").read_text()))
    assert (handle.nodes, handle.job) == (("a",), job.digest)
    assert replace(job, continuation=Continuation("run", "first", True)).digest == job.digest


def test_a_later_version_is_refused(released):
    record = released.output / "records/0001.result.json"
    output = Output(Location(str(released.output)))
    assert output.result(1).status == "failed"
    record.write_text(json.dumps({**json.loads(record.read_text()), "version": 99}))
    with pytest.raises(NodestageError, match=r"format version 99.*Upgrade nodestage"):
        output.result(1)
