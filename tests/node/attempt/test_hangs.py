"""Ranks that live and get nowhere."""

import pytest

from nodestage import NodestageError
from nodestage.node.attempt.hangs import HangWatch
from nodestage.protocol.job import Program
from nodestage.protocol.stack_report import Frame, StackRecord, describe_stacks
from nodestage.protocol.timing import Timing
from support import read_tree
from support.records import training

STUCK = """
    import ctypes, signal
    def exchange():
        time.sleep(600)
    def hold_the_gil():
        ctypes.PyDLL(None).sleep(600)
    def freeze():
        os.kill(os.getpid(), signal.SIGSTOP)
    (notes / f"up-{rank}").touch()
    until(lambda: len(list(notes.glob("up-*"))) == 4)
    {1: hold_the_gil, 3: freeze}.get(rank, exchange)()
"""


@pytest.mark.usefixtures("api")
def test_every_rank_s_stack_is_shown_be_it_in_c_frozen_or_behind_a_wrapper(project):
    # Rank 2's wrapper replaces PYTHONPATH, and with it our hook.
    wrapper = 'while [ ! -e "$TEST_NOTES/up-$RANK" ]; do echo .; sleep 0.3; done &'
    wrapper += ' [ "$RANK" != 2 ] || export PYTHONPATH=.; python run.py; echo done'
    project.set(cluster={"nodes": "a:2,b:2"})
    project.script(STUCK, command=["sh", "-c", wrapper], hang_timeout=2)
    with pytest.raises(NodestageError, match=r"made no progress for \d s") as caught:
        project.train()
    first, *lines = str(caught.value).splitlines()
    assert "Odd one out: rank 3 on b (frozen by a stop signal)." in first
    shown = [line.rpartition(", in ")[2] for line in lines if not line.startswith("    ")]
    assert shown == [
        *("rank 3 on b: frozen by a stop signal", "<module>", "freeze"),
        *("rank 0 on a; rank 2 on b:", "<module>", "exchange"),
        *("rank 1 on a:", "<module>", "hold_the_gil"),
    ]
    assert b"in hold_the_gil" in read_tree(project.output)["logs/0001/stacks-a.txt"]
    assert project.leftovers() == []


@pytest.mark.slow
@pytest.mark.usefixtures("api")
def test_the_rank_that_skips_a_real_all_reduce_is_pointed_out_and_the_job_restarts(project, api):
    project.set(cluster={"nodes": "a:1,b:1"}).script(
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        print("met")
        def load_batch():
            time.sleep(600)
        if rank == 1 and env["NODESTAGE_ATTEMPT"] == "1":
            load_batch()
        dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()  # or torch may abort as it exits
        """,
        hang_timeout=25,
        restarts=1,
    )
    assert project.train()["status"] == "completed"
    result = (project.output / "records/0001.result.json").read_text()
    assert "Odd one out: rank 1 on b (in load_batch at run.py:" in result
    assert "torch/distributed/distributed_c10d.py" in result


def seconds_until_hung(
    timeout_s=None, default_s=0, frozen=False, marker=lambda now: 0, step_s=1, warnings=None
):
    now, program = 0, Program(hang_timeout_s=default_s)
    watch = HangWatch(training(hang_timeout_s=timeout_s, program=program), Timing(), lambda: now)
    for now in range(step_s, 20_000, step_s):
        if (warning := watch.tick(marker(now), frozen)) and warnings is not None:
            warnings.append(warning)
        if watch.hung:
            return now - step_s
    return None


def test_when_silence_counts_as_a_hang():
    warnings = []
    assert seconds_until_hung(warnings=warnings) is None
    assert [w.split("for ")[1][:6] for w in warnings[:3]] == ["10 min", "20 min", "40 min"]
    assert seconds_until_hung(frozen=True) == Timing().frozen_s + 1
    assert seconds_until_hung(frozen=True, marker=lambda now: now // 30) is None
    assert seconds_until_hung(default_s=900) == 901
    assert seconds_until_hung(0, default_s=900, frozen=True) is None
    assert seconds_until_hung(100, marker=lambda now: min(now // 90, 5)) == 450 + 100
    assert seconds_until_hung(100, step_s=1000) is None  # the whole job was suspended


def rank(number, source):
    return StackRecord(number, [Frame("t.py", len(source), "f", source)])


@pytest.mark.parametrize(
    ("sources", "verdict"),
    [
        (["comm.Barrier()", "read()"], "Odd one out: rank 1 on n (in f at t.py:6)."),
        (["all_reduce(x)", "barrier()", "all_reduce(x)"], "Odd one out: rank 1 on n"),
        (["wait()", "wait()", "x()"], "Odd one out: rank 2 on n"),
        (["read()", "hvd.allreduce(x)", "read()"], "Odd one out: ranks 0, 2 on n"),
        (["barrier()"] * 2, "Every rank waits in the same collective"),
        (["a()", "bb()"], "No rank stands out."),
    ],
)
def test_the_odd_rank(sources, verdict):
    assert describe_stacks({"n": list(map(rank, range(9), sources))})[0].startswith(verdict)


def test_a_rank_that_has_exited_and_a_node_that_does_not_tell():
    stacks = {"a": [rank(0, "barrier()")], "b": [StackRecord(1, exited=True)]}
    assert describe_stacks(stacks)[0] == "Odd one out: rank 1 on b (exited)."
    assert describe_stacks({**stacks, "c": None})[0].startswith("c could not be asked")
