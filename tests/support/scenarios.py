"""What a job does on every remote back end. Subclass `Scenarios`, and supply `job` and `lab`."""

import os
import random
import signal

import pytest

from nodestage.control.plan import plan_upkeep
from nodestage.errors import NodestageError
from nodestage.spec import load_job
from support import wait_for
from support.contract import SECRET, Contract
from support.deployed import cancel_and_kill
from support.lab import STEADY
from support.wheels import from_folder, write_wheel

ALL_REDUCE = """
    from mpi4py import MPI
    world = MPI.COMM_WORLD
    rank = world.rank
    data = (Path(sys.argv[1]) / "f").read_text()
    report(sum=world.allreduce(rank), data=data, host=socket.gethostname())
"""


class RemoteContract(Contract):
    @pytest.fixture
    def plan(self, job):
        job.dataset("s3://bucket/x", storage_options={"secret": SECRET})
        return plan_upkeep(load_job(str(job.file), training=False), "stage")

    @pytest.fixture
    def kill(self, lab):
        return lambda handle, node: lab.kill(node, b"\0agent\0")


@pytest.mark.usefixtures("api")
class Scenarios:
    """`job` is a LabProject on the lab's three nodes, with ranks 2, 1 and 1.

    `lab` has `nodes`, `kill(node, text)`, `break_connections()` and `leftovers()`.
    """

    def test_ranks_get_their_variables_their_data_their_packages_and_the_code(self, job, lab):
        job.data({"f": b"content"}).script(
            """
            import lacking.heavy
            data = Path(sys.argv[1])
            report(world=env["WORLD_SIZE"], local=env["LOCAL_RANK"], data=(data / "f").read_text(),
                   code=Path("big.bin").stat().st_size, text=sys.argv[2], root=os.getuid() == 0,
                   interface=[env["GLOO_SOCKET_IFNAME"], env["NCCL_SOCKET_IFNAME"]])
            """,
            "{data}",
            text := 'it\'s $HOME; `x` $(y) "é" #1',
        )
        (job.folder / "code/big.bin").write_bytes(random.Random(0).randbytes(30 << 20))
        heavy = {"lacking/heavy.py": "", "lacking/big": random.Random(1).randbytes(5 << 20)}
        write_wheel(job.folder / "wheels", "lacking", files=heavy)
        result = job.set(
            train={"requirements": from_folder(job.folder / "wheels", "lacking")}
        ).train()
        a, b, c = lab.nodes
        same = {"world": "4", "data": "content", "code": 30 << 20, "text": text, "root": False}
        same["interface"] = [lab.interface, f"={lab.interface}"]
        assert job.reports() == {
            f"{node}-{rank}": {**same, "local": local}
            for rank, (node, local) in enumerate([(a, "0"), (a, "1"), (b, "0"), (c, "0")])
        }
        copies = [node["datasets"]["data"] for node in result["nodes"]]
        assert sorted((c["origin_bytes"], c["peer_bytes"]) for c in copies) == [
            (0, 7),
            (0, 7),
            (7, 0),
        ]
        assert {node["probe"]["filesystem"] for node in result["nodes"]} == {"ext4"}

    @pytest.mark.parametrize("launcher", ["mpi", "head"])
    def test_an_mpi_all_reduce_on_five_and_four_ranks(self, job, lab, launcher):
        a, b, _ = lab.nodes
        job.set(cluster={"nodes": f"{a}:5,{b}:4", "gpus": False}).data({"f": b"content"})
        job.script(ALL_REDUCE, "{data}", launcher=launcher)
        if launcher == "head":
            mpirun = ["mpirun", "-H", "{hosts}", "-np", "9", "--bind-to", "none"]
            job.set(train={"command": [*mpirun, "python", "run.py", "{data}"]})
        job.train()
        reports = job.reports()
        assert list(reports) == [f"{a if rank < 5 else b}-{rank}" for rank in range(9)]
        assert {(each["sum"], each["data"]) for each in reports.values()} == {(36, "content")}
        assert len({each["host"] for each in reports.values()}) == 2

    def test_a_broken_connection_stops_nothing_and_loses_no_line(self, job, lab, api):
        job.script(
            """
            note(f"ready-{node}")
            number = 0
            while number < 20 or not note("go"):
                print(f"line {number}.")
                number += 1
                time.sleep(0.1)
            report(lines=number)
            """
        )
        running = job.begin()
        for _ in range(2):
            wait_for(lab.break_connections, 30, "a connection to break")
        job.go()
        assert running.result()["status"] == "completed"
        name, facts = job.reports().popitem()
        lines = [f"rank {name[-1]}] line {number}." for number in range(facts["lines"])]
        run = api.latest_run()
        log = wait_for(lambda: lines[-1] in (log := api.log(run)) and log)
        assert [log.count(line) for line in lines] == [1] * len(lines)

    def test_a_new_flow_adopts_the_job_and_ctrl_c_saves_and_removes_all(self, job):
        job.script(STEADY)
        first = job.start("run", "job.yaml")
        job.wait_until_ready(first.poll)
        os.killpg(first.pid, signal.SIGKILL)
        second = job.start("run", "job.yaml")
        wait_for(lambda: "the nodes meet" in second.log.read_text(), 120)
        assert "already running" in second.log.read_text()
        os.killpg(second.pid, signal.SIGINT)
        assert job.finish(second)[1]["status"] == "cancelled"
        assert [(c["id"], c["name"]) for c in job.commits()] == [("0001-000001", "saved")]

    def test_a_cancel_outlasts_its_killed_flow_and_frees_the_nodes(self, job, lab, api):
        script = """
            note(f"ready-{node}")
            while not note("go"):
                time.sleep(0.3)
            if rank == 0:
                (checkpoints / "slow").write_text("saved")
        """
        process = job.script(script, stop_grace=200).start("run", "job.yaml")
        job.wait_until_ready(process.poll)
        run = cancel_and_kill(api, process)
        wait_for(lambda: "waiting for the last save" in api.log(run), 120)
        job.go()
        log = wait_for(lambda: "the nodes are released" in (log := api.log(run)) and log, 180)
        assert "0001-000001/slow" in log and "report: " in log
        assert "0001-000001/slow" in "".join(map(str, api.artifacts(run).values()))

    def test_a_killed_agent_is_named_and_sweep_removes_what_it_left(self, job, lab):
        from nodestage.flows import sweep

        running = job.script(STEADY).begin()
        lab.kill(victim := lab.nodes[1], b"\0agent\0")
        with pytest.raises(NodestageError, match=f"^{victim}: the node was lost"):
            running.result()
        swept = sweep(str(job.file))["nodes"]
        assert [node["name"] for node in swept if node["dead_runs"]] == [victim]

    @pytest.mark.slow
    def test_doctor_status_logs_and_a_hang(self, job, lab):
        job.set(cluster={"gpus": False}).script(
            """
            def elsewhere():
                until(lambda: False)
            note(f"ready-{node}")
            while not note("go"):
                print("at work")
                time.sleep(1)
            elsewhere() if rank == 2 else time.sleep(600)
            """,
            hang_timeout=15,
        )
        code, found = job.cli("doctor", "job.yaml")
        assert code == 0 and "4 rank(s) agree" in found["nodes"][2]["checks"][-1]["detail"], found
        running = job.begin()
        nodes = job.cli("status", "job.yaml")[1]["nodes"]
        assert [(n["name"], n["state"]) for n in nodes] == [(n, "training") for n in lab.nodes]
        (line,) = job.cli("logs", "job.yaml", "--rank=3", "--tail=1")[1]["lines"]
        assert line == {"node": lab.nodes[2], "rank": 3, "text": "at work"}
        job.go()
        with pytest.raises(NodestageError, match=f"Odd one out: rank 2 on {lab.nodes[1]} "):
            running.result()
        assert "in elsewhere" in job.cli("status", "job.yaml")[1]["reason"]

    @pytest.mark.slow
    def test_the_trainer_learns_real_images(self, job):
        training = job.trainer().train()["training"]
        print(training)
        assert training["val_samples"] == 500 and training["val_top1"] > 0.6
