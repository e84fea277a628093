import pytest

from support import read_tree

pytestmark = [pytest.mark.services, pytest.mark.usefixtures("api")]


def test_mpi_over_local_nodes_gives_each_its_own_paths(project):
    project.set(cluster={"nodes": "a:2,b:1"}).script(
        """
        from mpi4py import MPI
        assert sys.argv[1] == str(checkpoints) and f"/scratch/{node}/" in sys.argv[1]
        (checkpoints / "c").mkdir(exist_ok=True)
        (checkpoints / "c" / f"{node}{rank}").write_text(str(MPI.COMM_WORLD.allreduce(rank)))
        """,
        "{checkpoints}",
        launcher="mpi",
        checkpoint_settle=30,
    )
    assert read_tree(project.train()["checkpoint"]) == {"a0": b"3", "a1": b"3", "b2": b"3"}
    assert project.leftovers() == []
