"""When ranks get SIGTERM and SIGKILL, and which processes do."""

import signal
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodestage.node.attempt.stopping import Stopping
from nodestage.protocol.coordination import StopStage, TimeLeft
from nodestage.protocol.job import Program
from nodestage.protocol.timing import Timing
from support import read_tree
from support.records import training


def stages(left=None, awaits=True, grace_s=10, told_at=0, saving=(), takes_sigterm=True):
    """The second after which SIGTERM is sent, and the one after which SIGKILL is."""
    now, began = 0, {}
    script = replace(training(program=Program(takes_sigterm=takes_sigterm)), stop_grace_s=grace_s)
    stopping = Stopping(script, Timing(), lambda: now)
    for tick in range(8 * 700):
        now = tick / 8
        if left and now >= told_at:
            stopping.limit(TimeLeft(*(max(seconds + told_at - now, 0) for seconds in left)))
        stopping.advance(int(now) in saving, awaits)
        began.setdefault(stopping.stage, int(now))
        if stopping.stage is StopStage.KILL:
            break
    return began.get(StopStage.TERM), began[StopStage.KILL]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({}, (10, 20)),  # a cancel
        ({"left": (30, 30)}, (3, 20)),
        ({"left": (30, 30), "grace_s": 60}, (3, 120)),
        ({"left": (30, 90)}, (3, 60)),
        ({"left": (300, 300)}, (10, 120)),
        ({"left": (300, 300), "grace_s": 100}, (30, 200)),
        ({"left": (30, 30), "grace_s": 60, "told_at": 20}, (23, 120)),  # preempted in a cancel
        ({"left": (30, 190), "awaits": False}, (10, 20)),
        ({"left": (30, 190), "takes_sigterm": False}, (None, 10)),
        ({"left": (30, 30), "saving": range(1, 6)}, (6, 20)),
        ({"left": (30, 30), "saving": range(15, 50)}, (3, 50)),
    ],
)
def test_the_stages(case, expected):
    assert stages(**case) == expected


@given(st.integers(0, 600), st.integers(0, 600), st.integers(0, 200))
def test_a_limit_never_delays_sigterm_or_hastens_the_kill(least_s, more_s, grace_s):
    term, kill = stages((least_s, least_s + more_s), grace_s=grace_s)
    term_in_cancel, kill_in_cancel = stages(grace_s=grace_s)
    assert term <= min(term_in_cancel, least_s / 10 + 1)
    assert kill_in_cancel - 1 <= kill <= max(kill_in_cancel, Timing().save_s)


# As a framework does: the handler only notes the signal, and the save follows the step, which
# needs the loader's worker. The variable's name is in two halves where the flag is not watched.
SAVES_AFTER_ITS_STEP = """
    import multiprocessing, signal
    if resume:
        (notes / f"resumed-{node}").write_text(Path(resume, node).read_text())
        sys.exit()
    worker = multiprocessing.Process(target=time.sleep, args=[600], daemon=True)
    worker.start()
    told = []
    signal.signal(signal.SIGTERM, lambda *_: told.append("sigterm"))
    (notes / f"ready-{node}").touch()
    until(lambda: told or WATCHES and Path(env["NODESTAGE_SAVE" + "_FLAG"]).exists())
    time.sleep(STEP_S)
    assert worker.is_alive()
    (checkpoints / "last").mkdir()
    (checkpoints / "last" / node).write_text("".join(told) or "flag")
    worker.kill()
"""


@pytest.mark.usefixtures("api")
@pytest.mark.parametrize("told_by", ["sigterm", pytest.param("flag", marks=pytest.mark.slow)])
def test_a_preempted_script_saves_after_its_step(project, told_by):
    """With this `stop_grace`, a cancel's SIGTERM would come long after the test has given up."""
    settings = "WATCHES, STEP_S = False, 1"
    if told_by == "flag":
        settings = "WATCHES, STEP_S = 'NODESTAGE_SAVE_FLAG', 6"
    command = ["sh", "-c", "python run.py && echo done"]
    project.set(cluster={"nodes": "a:1,b:1"})
    project.script(f"    {settings}{SAVES_AFTER_ITS_STEP}", command=command, stop_grace=3600)
    flow = project.start("run", "job.yaml")
    for node in "ab":
        project.wait_for_note(f"ready-{node}")
    project.kill_agent("b", signal.SIGTERM)
    assert project.finish(flow)[0] == 0
    notes = read_tree(project.notes)
    assert notes["resumed-a"] == notes["resumed-b"] == told_by.encode()
