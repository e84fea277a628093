import signal

import pytest

from nodestage import NodestageError
from support import read_tree

pytestmark = [pytest.mark.services, pytest.mark.usefixtures("api")]


def test_mpi_over_local_nodes_gives_each_its_own_paths_and_shared_memory(project):
    project.set(cluster={"nodes": "a:2,b:2"}).script(
        """
        from multiprocessing.connection import Listener
        from mpi4py import MPI
        Listener().close()  # as a DataLoader's workers do, however long the scratch path is
        assert sys.argv[1] == str(checkpoints) and f"/scratch/{node}/" in sys.argv[1]
        assert MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED).allgather(node) == [node] * 2
        (checkpoints / "c").mkdir(exist_ok=True)
        (checkpoints / "c" / f"{node}{rank}").write_text(str(MPI.COMM_WORLD.allreduce(rank)))
        """,
        "{checkpoints}",
        launcher="mpi",
        checkpoint_settle=30,
    )
    assert read_tree(project.train()["checkpoint"]) == dict.fromkeys(("a0", "a1", "b2", "b3"), b"6")
    assert project.leftovers() == []


def test_under_head_a_long_scratch_path_leaves_room_for_sockets(project):
    mpirun = ["mpirun", "-H", "{hosts}", "-np", "2", "--bind-to", "none"]
    project.set(cluster={"nodes": "a:1,b:1", "scratch": f"scratch/{'long' * 20}"}).script(
        "from multiprocessing.connection import Listener; Listener(); (notes / node).touch()",
        launcher="head",
        command=[*mpirun, "python", "run.py"],
    )
    assert project.attempt().error is None and len(read_tree(project.notes)) == 2


SAVES_ON_SIGTERM = """
    import signal
    from mpi4py import MPI
    def save(*_):
        time.sleep(2)  # longer than mpirun would wait
        (checkpoints / "last").mkdir(exist_ok=True)
        (checkpoints / "last" / node).write_text(str(MPI.COMM_WORLD.allreduce(1)))
        sys.exit(0)
    signal.signal(signal.SIGTERM, save)
    (notes / f"ready-{node}").touch()
    time.sleep(600)
"""


@pytest.mark.parametrize("launcher", ["mpi", pytest.param("head", marks=pytest.mark.slow)])
def test_a_checkpoint_saved_on_sigterm_counts_under_a_launcher(project, launcher):
    project.set(cluster={"nodes": "a:1,b:1"})
    project.script(SAVES_ON_SIGTERM, launcher=launcher, stop_grace=0)
    if launcher == "head":
        mpirun = ["mpirun", "-H", "{hosts}", "-np", "2", "--bind-to", "none"]
        project.set(train={"command": [*mpirun, "python", "run.py"]})
    flow = project.start("run", "job.yaml")
    for node in "ab":
        project.wait_for_note(f"ready-{node}")
    flow.send_signal(signal.SIGINT)
    result = project.finish(flow)[1]
    assert result["status"] == "cancelled"
    assert read_tree(result["checkpoint"]) == {"a": b"2", "b": b"2"}


def test_under_mpirun_doctor_sums_and_waits_out_no_time_limit(project):
    project.set(cluster={"nodes": "a:2,b:1", "time_scale": 100}).script("", launcher="mpi")
    checks = project.cli("doctor", "job.yaml")[1]["nodes"][0]["checks"]
    assert checks[-1]["detail"].startswith("3 rank(s) agree, over mpi")


@pytest.mark.slow
def test_under_mpirun_failures_and_hangs_name_rank_and_node(project):
    project.set(cluster={"nodes": "a:2,b:1"}).script(
        """
        from mpi4py import MPI
        print("met")
        if rank == 2:
            time.sleep(600) if env["NODESTAGE_ATTEMPT"] == "1" else 1 / 0
        MPI.COMM_WORLD.Barrier()
        """,
        launcher="mpi",
        hang_timeout=15,
        command=["python", "-m", "mpi4py", "run.py"],
    )
    with pytest.raises(NodestageError, match=r"Odd one out: rank 2 on b \(in <module>"):
        project.train()
    with pytest.raises(NodestageError, match=r"(?s)after rank 2 failed on b.*ZeroDivisionError"):
        project.train()
