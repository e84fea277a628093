"""`status`, `logs`, and what of the ranks' output reaches the journal."""

import json
import shutil
import subprocess
import tracemalloc
from types import SimpleNamespace

from nodestage.cli import main
from nodestage.errors import TransientError
from nodestage.node.ranks.log_feed import LogFeed
from nodestage.stores.segments import StoredFile
from support import ROOT, wait_for
from support.project import NODESTAGE


def test_status_and_logs_before_during_and_after_a_job_whose_flow_is_dead(project, api, capsys):
    def ask(command, *flags):
        assert main([command, str(project.file), "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    project.set(cluster={"nodes": "a:1,b:1"}).script(
        """
        for number in range(5000 if rank else 2):
            print("line", number)
        (checkpoints / "c").write_text("x")
        committed(1)
        (notes / f"ready-{node}").touch()
        until((notes / "go").exists)
        print("\\x1b[1mthe end")
        """
    )
    assert (ask("status")["state"], ask("logs")["lines"]) == ("not started", [])
    flow = project.start("run", "job.yaml")
    for node in "ab":
        project.wait_for_note(f"ready-{node}")
    flow.kill()
    found = ask("status", "--stacks")
    assert (found["state"], found["running"], found["attempt"]) == ("training", True, 1)
    assert [(n["name"], n["state"]) for n in found["nodes"]] == [
        ("a", "training"),
        ("b", "training"),
    ]
    assert found["checkpoint"].endswith("0001-000001/c") and ", in until" in found["stacks"]
    assert ask("logs", "--rank=0", "--tail=1")["lines"] == [
        {"node": "a", "rank": 0, "text": "line 1"}
    ]
    assert len(ask("logs", "--rank=1")["lines"]) < 2000

    command = [*NODESTAGE, "logs", project.file, "-f", "--tail=1"]
    follower = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
    project.started.append(follower)
    assert follower.stdout.readline() == "[a rank 0] line 1\n"
    (project.notes / "go").touch()
    wait_for(lambda: ask("status")["state"] == "completed")
    assert main(["cancel", str(project.file)]) == 0  # or the idle agents would wait a while
    rest = follower.stdout.read()
    assert "[a rank 0] the end" in rest and "lines are only in the log file]" in rest
    capsys.readouterr()
    found = ask("status")
    assert (found["state"], found["running"], found["nodes"]) == ("completed", False, [])
    whole = [line["text"] for line in ask("logs", "--rank=1")["lines"]]
    assert whole == [*(f"line {number}" for number in range(5000)), "the end"]
    assert main(["logs", str(project.file), "--attempt=2"]) == 1
    (project.output / "records/0001.result.json").unlink()
    (project.output / "records/0001.alive.json").write_text('{"version": 1, "at": 0}')
    capsys.readouterr()
    assert (ask("status")["state"], ask("status")["checkpoint"]) == ("lost", found["checkpoint"])


def test_a_flood_is_cut_and_counted_and_its_end_is_kept():
    shown = []
    feed = LogFeed(SimpleNamespace(emit=lambda event: shown.extend(event.lines)), 5, 64)
    feed.add([str(number) for number in range(10_000)])
    feed.close()
    gap = "[9,890 lines are only in the log file]"
    assert shown == [*map(str, range(100)), gap, *map(str, range(9990, 10_000))]


def test_a_stored_log_is_shown_inert_and_in_flat_memory(project, capfd, monkeypatch):
    def logs(*flags):
        tracemalloc.start()
        try:
            code = main(["logs", str(project.file), "--attempt=1", *flags])
            assert tracemalloc.get_traced_memory()[1] < 10 << 20
        finally:
            tracemalloc.stop()
        return code, capfd.readouterr().out

    def break_off(log, start):
        yield b"first\n"
        raise TransientError("it is down")

    project.script("")
    shutil.copytree(ROOT / "tests/formats/0.1.0/output", project.output)
    log = project.output / "logs/0001/rank-0.log"
    released = [f"[rank 0] {line}" for line in log.read_text().splitlines()]
    assert main(["logs", str(project.file), "--attempt=1"]) == 0
    assert capfd.readouterr().out.splitlines() == released
    log.write_bytes((b"x" * 99_999 + b"\n") * 300 + b"\x1b[2J\x1b]0;title\x07red\n\nno end")
    assert logs("--tail=3") == (0, "[rank 0] red\n[rank 0] \n[rank 0] no end\n")
    assert logs()[1].count("\n") == len(json.loads(logs("--json")[1])["lines"]) == 303
    monkeypatch.setattr(StoredFile, "chunks", break_off)
    code, shown = logs("--json")
    lines = [{"node": None, "rank": 0, "text": "first"}]
    assert (code, json.loads(shown)) == (
        1,
        {"lines": lines, "status": "failed", "error": "it is down"},
    )
