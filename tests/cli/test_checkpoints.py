"""`nodestage checkpoints` and `nodestage fetch`, with no Prefect."""

import json
import shutil
from dataclasses import replace

import pytest

from nodestage.cli import main
from nodestage.output.folder import Output
from nodestage.output.records import Rewind
from nodestage.protocol.checkpoints import Trust
from nodestage.protocol.job import Location
from support import ROOT, wait_for
from support.records import claim_record, store_commit


@pytest.fixture
def ask(project, capsys, monkeypatch):
    def ask(command, *arguments, code=0):
        assert main([command, "job.yaml", *arguments]) == code
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in arguments else printed.out + printed.err

    monkeypatch.chdir(project.folder)
    return ask


def test_a_released_output_is_listed_and_fetched(project, ask):
    shutil.copytree(ROOT / "tests/formats/0.1.0", project.folder, dirs_exist_ok=True)
    (row,) = ask("checkpoints", "--json")["checkpoints"]
    assert (row["name"], row["bytes"], row["trust"], row["resumes"]) == ("first", 15, "whole", True)
    assert row["url"] == str(project.folder / "output/checkpoints/0001-000001/first")
    assert ask("status", "--json")["checkpoint_at"] == row["written_at"]
    assert ask("fetch", "--json")["checkpoint"] == str(project.folder / "job-checkpoints/first")
    assert (project.folder / "job-checkpoints/first").read_text() == "saved by 0.1.0\n"
    assert "not empty" in ask("fetch", code=1)
    assert "within the job's `output`" in ask("fetch", "output/files", code=1)
    assert "first (0001-000001)" in ask("fetch", "other", "--checkpoint", "second", code=1)


def test_the_list_tells_what_is_abandoned_rejected_damaged_and_resumed_from(project, ask):
    output = Output(Location(str(project.script("").output)))
    assert "holds no checkpoints" in ask("checkpoints")
    assert "holds no checkpoint" in ask("fetch", code=1)
    trusts = [Trust.REJECTED, Trust.PROVISIONAL, Trust.WHOLE]
    _, chosen, _ = (
        store_commit(output, n, {f"step-{n}": ""}, trust=t) for n, t in enumerate(trusts)
    )
    (project.output / "checkpoints/0001-000007.json").write_text("{")
    rewind = Rewind("run", 2, chosen.id, chosen.age_order, chosen.priority)
    output.create_claim(2, replace(claim_record(), rewinds=[rewind]))
    _, first, second, third, *warnings = ask("checkpoints").splitlines()
    assert "rejected" in first and "not known" in second and second.endswith("resumes from it")
    assert third.endswith("abandoned by --resume-from") and "000007.json is damaged" in warnings[-1]
    assert ask("status", "--json")["checkpoint"] == output.url_of(chosen)
    assert ask("fetch", "a", "--json")["id"] == chosen.id
    assert ask("fetch", "b", "--checkpoint", "step-2", "--json")["id"] == "0001-000002"


def test_a_live_job_also_lists_the_save_that_is_held_back(project, ask):
    project.script(
        """
        (checkpoints / "step-1.pt").write_text("1")
        committed(1)
        with open(checkpoints / "step-2.pt", "w") as file:
            file.write("2"), file.flush()
            until((notes / "end").exists)
        """,
        checkpoint_settle=0.1,
    )

    def look(agents):
        try:
            wait_for(
                lambda: "keeps one of its files open" in ask("checkpoints"), 60, "the held save"
            )
            stored, held = ask("checkpoints", "--json")["checkpoints"]
            assert stored["resumes"] and (held["name"], held["url"]) == ("step-2.pt", None)
            assert "open" in held["note"] and "held back: step-2.pt" in ask("status")
        finally:
            (project.notes / "end").touch()

    project.attempt(look)
