"""`nodestage cache verify`, on real agents."""

import json
import os
from pathlib import Path

import pytest

from nodestage.cli import main
from nodestage.protocol.steps import Stage, VerifyCache
from support import read_tree, write_tree
from support.data import random_files, tar_bytes
from support.inline import stage_file, stage_inline, step_inline

FILES = random_files(20, 1000)


def flip(path, at=0):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.chmod(0o644)
    path.write_bytes(content)


@pytest.fixture
def verify(project, capsys):
    def verify():
        code = main(["cache", "verify", str(project.file), "--json"])
        result = json.loads(capsys.readouterr().out)
        return code, [entry for node in result["nodes"] for entry in node["entries"]]

    return verify


@pytest.mark.parametrize(
    ("placement", "fetched"), [("replicate", (0, 1000)), ("partition", (1000, 0))]
)
def test_a_flipped_byte_is_found_and_only_its_file_fetched(project, verify, placement, fetched):
    source = write_tree(project.folder / "source", FILES)
    project.set(cluster={"nodes": "a,b"}).dataset(source, placement=placement)
    copy = Path(project.stage_together()[1].path)
    before = read_tree(copy)
    flip(copy / min(before))
    code, (a, b) = verify()
    assert (code, a["damaged"], b["damaged"], b["repaired"]) == (0, [], [min(before)], True)
    assert (b["origin_bytes"], b["peer_bytes"]) == fetched and read_tree(copy) == before
    assert project.leftovers() == []


def test_what_cannot_be_repaired_is_withdrawn_unless_it_is_in_use(project, verify):
    for name in ("busy", "gone", "other"):
        project.dataset(write_tree(project.folder / name, {"f": name}), name)
        flip(Path(stage_inline(project, name).path, "f"))
    del project.job["datasets"]["other"]
    os.rename(project.folder / "gone", project.folder / "moved")
    with project.set().agents() as user:
        user.ask("a", Stage("busy", cached_only=True))
        code, entries = verify()
    busy, gone, other = sorted(entries, key=lambda entry: entry["source"])
    assert code == 1 and not any(entry["repaired"] for entry in entries)
    assert busy["path"] and "A run is using it" in busy["why_not"]
    assert not gone["path"] and "does not exist" in gone["why_not"]
    assert not other["path"] and "not this job's" in other["why_not"]


@pytest.mark.parametrize("harm", ["link", "stranger", "ledger's syntax", "ledger's sum"])
def test_other_damage_is_found_and_mended(project, harm):
    link = {"type": b"2", "linkname": "f"}
    copy = Path(stage_file(project, "x.tar", tar_bytes({"f": b"1", "g": b"2", "l": link})).path)
    copy.chmod(0o755)
    ledger = copy.with_name("ledger")
    if harm == "link":
        (copy / "l").unlink()
    if harm in ("link", "stranger"):
        (copy / harm[0]).symlink_to("g")
    else:
        flip(ledger, 0 if harm.endswith("syntax") else ledger.read_bytes().index(b"]]\n") - 1)
    found = [harm[0]] if harm in ("link", "stranger") else ["(its checksums)"]
    assert step_inline(project, VerifyCache()).entries[0].damaged == found
    assert read_tree(stage_inline(project).path) == {"f": b"1", "g": b"2", "l": b"1"}
    assert step_inline(project, VerifyCache()).entries[0].damaged == []
