"""What a failed rank is said to have done, and which failures count as the same one."""

import signal

import pytest

from nodestage.node.ranks.failures import RankExit, describe_exit, output_tail

RAISED = ["Traceback (most recent call last):", '  File "t.py"', "ValueError: real"]


def failure(*lines, rank=0, code=1, scratch="/scratch/a", fatal_code=None):
    return describe_exit(RankExit(rank, code, list(lines), 0), ["a", "a", "b"], scratch, fatal_code)


def test_a_traceback_is_shown_although_other_lines_have_buried_it():
    assert "ValueError: real" in output_tail([*RAISED, *["child"] * 200], tagged=False)[1]
    for tag in ("[1,{}]<stderr>:", "[prterun-n1-77@1,{}]<stderr>: ", "[{}] "):
        lines = [tag.format(rank) + line for line in RAISED for rank in (2, 0)]
        assert output_tail([*lines, "mpirun noticed"], tagged=True) == (2, "\n".join(lines[::2]))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (failure(*RAISED, rank=0), failure(*RAISED, rank=2)),
        (failure("loss 0.5", *RAISED), failure("epoch over", *RAISED, "wandb: syncing")),
        (failure("OSError: step 7 at 0x7fab"), failure("OSError: step 1200 at 0x55ce")),
        (failure("OSError: runs/3fa9c0de11/x"), failure("OSError: runs/b07e44aa9f/x")),
        (failure("OSError: /scratch/a/x"), failure("OSError: /nvme/b/x", scratch="/nvme/b")),
        (failure("gave up at 10:15:02"), failure("gave up at 10:16:40")),
        (failure(code=-signal.SIGSEGV), failure(rank=1, code=-signal.SIGSEGV)),
        (
            failure(*(f"[1,0]<stderr>:{line}" for line in RAISED), rank=None),
            failure(*(f"[1,2]<stderr>:{line}" for line in RAISED), rank=None),
        ),
    ],
)
def test_one_fault_has_one_signature_on_any_rank_and_at_any_time(one, other):
    assert one.message != other.message and one.signature == other.signature


def test_other_faults_have_other_signatures():
    failures = [
        *(failure(*RAISED), failure(*RAISED, code=2), failure(*RAISED, "KeyError: 'x'")),
        *(failure("no data"), failure("no room"), failure(), failure(code=-signal.SIGKILL)),
    ]
    assert len({each.signature for each in failures}) == len(failures)


def test_only_the_program_s_own_exit_code_rules_out_a_restart():
    assert failure(code=78).restartable and failure(code=1, fatal_code=78).restartable
    assert not failure(code=78, fatal_code=78).restartable


def test_a_rank_that_lost_its_peer_is_not_the_cause():
    assert failure("RuntimeError: Connection closed by peer").is_secondary
    assert not failure(*RAISED).is_secondary
