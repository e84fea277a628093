"""Faults that last until a time limit expires, on local nodes. With -s, they print their times."""

import os
import signal
import time

import pytest

from nodestage.report.observer import observed_by
from support import wait_for
from support.lab import QUICK, QUICK_TIMING
from support.losses import Stopwatch
from support.servers import minio_server

pytestmark = [pytest.mark.services, pytest.mark.usefixtures("api")]

SAVES_SLOWLY = """
    import signal
    def save(*_):
        (checkpoints / "saved").mkdir(exist_ok=True)
        with open(checkpoints / "saved" / node, "w") as file:
            for _ in range(45):
                file.write("."), file.flush(), time.sleep(float(sys.argv[2]) / 45)
        sys.exit()
    if resume:
        (notes / node).write_text(str([len(p.read_text()) for p in Path(resume).iterdir()]))
        sys.exit()
    signal.signal(signal.SIGTERM, save)
    (notes / f"ready-{node}").touch()
    until(lambda: sys.argv[1] == "flag" and Path(env["NODESTAGE_SAVE_FLAG"]).exists())
    save()
"""


@pytest.fixture
def project(project):
    return project.set(cluster=QUICK)


@pytest.mark.parametrize("told_by", ["flag", "sigterm"])
def test_a_preemption_waits_for_a_slow_save_and_the_job_resumes_from_it(project, told_by):
    saving_s = QUICK_TIMING.silence_s + 1  # also longer than `stop_grace`, twice over
    project.set(cluster={"nodes": "a:1,b:1"})
    project.script(SAVES_SLOWLY, told_by, str(saving_s), stop_grace=saving_s / 3)
    flow = project.start("run", "job.yaml")
    for node in "ab":
        project.wait_for_note(f"ready-{node}")
    project.kill_agent("b", signal.SIGTERM)
    assert project.finish(flow)[0] == 0
    assert [(project.notes / node).read_text() for node in "ab"] == ["[45, 45]"] * 2


@pytest.mark.parametrize(
    ("victim", "node"), [("os.getpid()", "b"), ("os.getppid()", "b"), ("os.getppid()", "a")]
)
def test_a_frozen_rank_or_agent_is_named_by_default(project, victim, node):
    project.set(cluster={"nodes": "node-a:1,node-b:1"}).script(
        f"""
        if node == "node-{node}":
            print("freezing")
            time.sleep(1)
            os.kill({victim}, 19)
        time.sleep(600)
        """
    )

    class FromTheFreeze(Stopwatch):
        def line(self, text, warning=False):
            self.start() if text.endswith("freezing") else super().line(text, warning)

    with observed_by(watch := FromTheFreeze(f"node-{node}")):
        watch.check(f"local, {victim} frozen", project.train)
    assert project.processes() == {}


def test_a_quiet_step_is_no_hang_by_default(project):
    quiet_s = QUICK_TIMING.frozen_s * 1.5
    assert project.script(f"time.sleep({quiet_s})").train()["status"] == "completed"


def test_a_store_that_freezes_holds_up_no_step_and_sweep_delivers_the_newest(project, tmp_path):
    from nodestage.flows import sweep

    (folder := tmp_path / "s3").mkdir()
    with minio_server(folder) as s3:
        project.script(
            """
            (notes / "ready").touch()
            until((notes / "go").exists)
            for step in range(1, 13):
                (checkpoints / f"step-{step}").write_text(str(step))
                (checkpoints / f"step-{step - 2}").unlink(missing_ok=True)
                time.sleep(1)
            (notes / "done").touch()
            """
        ).set(output=f"s3://{s3.BUCKET}/out", output_options=s3.options)
        flow = project.start("run", "job.yaml")
        project.wait_for_note("ready")
        os.kill(s3.pid, signal.SIGSTOP)
        (project.notes / "go").touch()
        project.wait_for_note("done")
        ended_at = time.monotonic()
        wait_for(lambda: flow.poll() is not None, 330)
        print(f"failed {time.monotonic() - ended_at:.0f} s after the ranks ended")
        assert "could not be saved" in project.finish(flow)[1]["error"]
        assert len(list(project.scratch.glob("*/*/undelivered/*/*/step-*"))) <= 3
        os.kill(s3.pid, signal.SIGCONT)
        assert sweep(str(project.file))["delivered"][-1].endswith("/step-12")
        assert any(key.endswith("/step-12") for key in s3.keys("out/checkpoints"))
