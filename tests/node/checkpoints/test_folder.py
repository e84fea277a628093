"""`{checkpoints}` on real agents, with real scripts, kills and signals."""

import json
import time
from pathlib import Path

import pytest

from nodestage.protocol.attempt import StopKind
from support import read_tree, wait_for

TREE = """
    def tree():
        found = (path for path in checkpoints.rglob("*") if not path.is_dir())
        return {str(path.relative_to(checkpoints)): path.read_text() for path in found}
    def put(path, text):
        (checkpoints / path).parent.mkdir(parents=True, exist_ok=True)
        (checkpoints / path).write_text(str(text))
    def records():
        found = []
        for path in sorted(output.glob("checkpoints/*.json")):
            try:
                found.append(json.loads(path.read_text()))
            except FileNotFoundError:
                pass
        return found
    def stored(name):
        until(lambda: any(name in record["names"] for record in records()))
"""


def note(project, name):
    return json.loads((project.notes / name).read_text())


def cancel_at(project, name):
    def cancel(agents):
        project.wait_for_note(name)
        agents.stop(StopKind.CANCEL)

    return cancel


def test_the_folder_comes_back_at_the_same_path_with_its_pointers_best_and_logs(project):
    project.set(cluster={"nodes": "a:1,b:1"}).script(
        TREE
        + """
    seen = {"path": str(checkpoints), "resume": resume, "tree": tree()}
    (notes / f"{node}-{env['NODESTAGE_ATTEMPT']}").write_text(json.dumps(seen))
    if resume:
        assert (checkpoints / "last.ckpt").is_symlink()
        if node == "a":
            put("predictions.json", "[]"), put("model.safetensors", "final")
        sys.exit()
    put("train.log", node)
    if node == "a":
        put("config.json", "{}")
        events = open(checkpoints / "events.out.tfevents.1", "w")
        events.write("still open"), events.flush()
    for step in (1, 2, 3, 4):
        put(f"step-{step}/shard-{rank}", step)
        if node == "a":
            put(f"step-{step}/state.json", json.dumps({"best": f"{checkpoints.name}/step-2"}))
            put("latest", f"step-{step}")
            (checkpoints / "last.ckpt").unlink(missing_ok=True)
            (checkpoints / "last.ckpt").symlink_to(f"step-{step}/shard-0")
            if step == 4:
                __import__("shutil").rmtree(checkpoints / "step-3")
        until(lambda: any(
            record["pointers"].get("last.ckpt", {}).get("text") == f"step-{step}/shard-0"
            and len(record["files"]) == 3 for record in records()
        ))
    until(lambda: not (checkpoints / "step-3").exists())
    (notes / node).touch()
    until(lambda: (notes / "a").exists() and (notes / "b").exists())
    os.kill(os.getpid(), 9)
    """,
        keep_checkpoints=1,
    )
    assert project.attempt().status == "failed"
    result = project.attempt()
    assert result.status == "completed", result.error
    for node in "ab":
        first, second = note(project, f"{node}-1"), note(project, f"{node}-2")
        assert (first["tree"], second["resume"]) == ({}, f"{first['path']}/step-4")
        assert second["tree"].pop("train.log") in "ab"
        assert second["tree"] == {
            **{f"step-{step}/shard-{rank}": str(step) for step in (2, 4) for rank in (0, 1)},
            **{f"step-{step}/state.json": '{"best": "checkpoints/step-2"}' for step in (2, 4)},
            "latest": "step-4",
            "last.ckpt": "4",
            "config.json": "{}",
            "events.out.tfevents.1": "still open",
        }
    assert [commit["name"] for commit in project.commits()] == [
        "step-2",
        "step-4",
        "model.safetensors",
    ]
    stored = read_tree(project.output)
    assert {text for path, text in stored.items() if path.endswith("train.log")} == {b"a", b"b"}
    final = {"config.json", "model.safetensors", "predictions.json"}
    assert final <= set(read_tree(project.output / "files"))
    assert Path(result.checkpoint).read_text() == "final"


@pytest.mark.usefixtures("api")
def test_a_job_killed_in_its_first_save_starts_again_with_a_warning(project, caplog):
    project.set(cluster={"nodes": "a:1,b:1"}).script(
        TREE
        + """
    if resume:
        open(f"{resume}/shard-1")
    if env["NODESTAGE_ATTEMPT"] == "1" and node == "b":
        committed(1)
        os.kill(os.getpid(), 9)
    put(f"step-1/shard-{rank}", env["NODESTAGE_ATTEMPT"])
    time.sleep(600 * (env["NODESTAGE_ATTEMPT"] == "1"))
    """,
        restarts=1,
    )
    assert read_tree(project.train()["checkpoint"]) == {"shard-0": b"3", "shard-1": b"3"}
    assert [commit["trust"] for commit in project.commits()] == ["rejected", "whole"]
    assert "starts again from the beginning" in caplog.text


def test_a_save_on_sigterm_that_ends_in_exit_143_counts_and_logs_hold_nothing_up(project):
    project.set(cluster={"nodes": "a:1,b:1"}).script(
        TREE
        + """
    import signal
    def save(*_):
        if rank == 0:
            time.sleep(1)  # the other rank has exited by now
            put("lightning_logs/version_0/checkpoints/epoch=0-step=7.ckpt", 7)
        sys.exit(143)
    signal.signal(signal.SIGTERM, save)
    put(f"lightning_logs/version_0/events.out.tfevents.{rank}", "")
    events = open(checkpoints / f"lightning_logs/version_0/events.out.tfevents.{rank}", "w", 1)
    (notes / node).touch()
    while True:
        print("loss", file=events), time.sleep(0.05)
    """,
        stop_grace=0,
        checkpoint_pattern="lightning_logs/*/checkpoints/*.ckpt",
    )
    result = project.attempt(
        lambda agents: [project.wait_for_note("b"), cancel_at(project, "a")(agents)]
    )
    assert (result.status, Path(result.checkpoint).read_text()) == ("cancelled", "7")
    assert [commit["trust"] for commit in project.commits()] == ["whole"]
    assert not [text for text in project.notices if "waiting for" in text]
    assert len(read_tree(project.output / "files")) == 2


def test_a_file_that_is_replaced_faster_than_it_settles_is_committed(project):
    project.script(
        TREE
        + """
    for step in range(1000):
        put("last.pt.tmp", step), (checkpoints / "last.pt.tmp").rename(checkpoints / "last.pt")
        time.sleep(1.5)
        if records():
            os.kill(os.getpid(), 9)
    """,
        checkpoint_settle=60,
    )
    assert project.attempt().checkpoint.endswith("/last.pt")


@pytest.mark.services
def test_very_many_old_files_cost_neither_the_last_save_nor_a_printing_job_its_life(project):
    project.script(
        TREE
        + """
    for number in range(20_000):
        put(f"samples/{number // 100}/{number}.png", number)
    (notes / "ready").touch()
    while not os.path.exists(env["NODESTAGE_SAVE_FLAG"]):
        print("step"), time.sleep(0.1)
    put("step-9/weights", 9)
    time.sleep(600)
    """,
        hang_timeout=10,
        stop_grace=3,
    )

    def cancel(agents):
        wait_for((project.notes / "ready").exists, 120)
        time.sleep(12)
        agents.stop(StopKind.CANCEL)

    result = project.attempt(cancel)
    assert result.status == "cancelled" and result.checkpoint, (result, project.notices)
    assert read_tree(result.checkpoint) == {"weights": b"9"}
    left = [*project.scratch.glob("**/.logs-0001.files/**/*.png")]
    uploaded = [*project.output.glob("files/**/*.png")]
    assert len({path.name for path in left + uploaded}) == 20_000
