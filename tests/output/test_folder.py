"""Reading and writing the records in `output`."""

import json
from pathlib import Path

import pytest

from nodestage.cli import main
from nodestage.errors import NodestageError
from nodestage.output.folder import Output
from nodestage.output.records import Claim, HeartbeatRecord
from nodestage.protocol.attempt import AttemptResult
from nodestage.protocol.endings import AttemptStatus, ErrorRecord
from nodestage.protocol.job import Location
from support.records import commit_of

RELEASED = Path(__file__).parents[1] / "formats/0.1.0/output"


@pytest.fixture
def output(tmp_path):
    return Output(Location(str(tmp_path / "out")))


def test_the_released_records_are_written_back_with_the_same_content(output):
    released = Output(Location(str(RELEASED)))
    output.create_claim(1, released.claim(1))
    output.write_heartbeat(1, released.heartbeat(1))
    output.write_result(1, released.result(1))
    output.commit(*released.commits(1))
    paths = [path.relative_to(RELEASED) for path in RELEASED.glob("*/*.json")]
    assert len(paths) == 4
    for path in paths:
        written = Path(output.store.url, path).read_text()
        written, stored = json.loads(written), json.loads((RELEASED / path).read_text())
        if path.parent.name == "checkpoints":  # format 2 only adds keys
            written = {key: written[key] for key in stored} | {"version": written["version"] - 1}
        assert written == stored


def test_a_failure_s_signature_is_not_stored(output):
    error = ErrorRecord("AttemptFailed", "it failed", "exit code 1")
    output.write_result(1, AttemptResult(AttemptStatus.FAILED, error))
    assert output.result(1).error == ErrorRecord("AttemptFailed", "it failed")


@pytest.mark.parametrize("content", ["{", "[]", '{"at": 1}', '{"version": 1, "at": "noon"}'])
def test_a_damaged_record_is_named(output, content):
    output.write_heartbeat(1, HeartbeatRecord(1.0))
    Path(output.store.url, "records/0001.alive.json").write_text(content)
    with pytest.raises(NodestageError, match=r"0001\.alive\.json is damaged"):
        output.heartbeat(1)


@pytest.mark.parametrize("key", ["version", "nodes", "crc32", "0001"])
def test_a_commit_that_is_damaged_and_still_json_is_passed_over(output, key):
    for number in (1, 2):
        output.commit(commit_of(number, "c"))
    record = Path(output.store.url, "checkpoints/0001-000002.json")
    record.write_text(record.read_text().replace(key, "x" + key[1:]))
    assert output.commits(1) == [commit_of(1, "c")] and str(record) in str(output.damaged[0])


def test_the_status_of_a_lost_job_names_its_checkpoint_and_not_a_later_log(project, capsys):
    output = Output(Location(str(project.script("pass").output)))
    output.create_claim(1, Claim("there", "run", "host", 1, None, started_at=0.0))
    output.commit(commit_of(1, "model.pt"))
    output.commit(commit_of(2, "train.log"))
    main(["status", str(project.file), "--json"])
    status = json.loads(capsys.readouterr().out)
    assert (status["state"], Path(status["checkpoint"]).name) == ("lost", "model.pt")
