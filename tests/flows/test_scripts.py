"""Users' own scripts under the train flow."""

import json
import sys

import pytest

from nodestage import NodestageError
from nodestage.protocol.steps import ListCache
from support import ROOT, read_tree, wait_for, write_tree

pytestmark = pytest.mark.usefixtures("api")


@pytest.fixture
def project(project):
    write_tree(project.folder, {"images/f": "1", "labels/g": "2"})
    return project.set(cluster={"nodes": "a:2,b:1"}).dataset("images", "images")


def test_each_rank_gets_its_variables_its_data_and_the_code(project, api):
    arguments = ["{images}/f", "{my-labels}", "{resume}", "{hosts}", "{x} $HOME `id` ; 'é\""]
    project.dataset("labels", "my-labels").script(
        """
        import helper
        seen = {"argv": sys.argv[1:], "env": dict(env), "files": sorted(os.listdir())}
        (notes / str(rank)).write_text(json.dumps(seen))
        print("hello from", rank)
        """,
        *arguments,
        code_exclude=["*.log"],
    )
    unshipped = {"code/x.log": "", "code/.git/HEAD": "", "code/env/pyvenv.cfg": ""}
    write_tree(project.folder, {"code/helper.py": "", **unshipped})
    result = project.train()

    assert (result["status"], result["training"], result["checkpoint"]) == ("completed", None, None)
    for rank, (node, local, local_world) in enumerate([(0, 0, 2), (0, 1, 2), (1, 0, 1)]):
        seen = json.loads((project.notes / str(rank)).read_text())
        paths = {name: copy["path"] for name, copy in result["nodes"][node]["datasets"].items()}
        assert paths["images"].startswith(f"{project.scratch}/{'ab'[node]}/")
        filled = [f"{paths['images']}/f", paths["my-labels"], "", "a:2,b:1", arguments[-1]]
        assert seen["argv"] == filled
        names = ["LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "WORLD_SIZE"]
        assert [int(seen["env"][name]) for name in names] == [local, local_world, node, 3]
        assert seen["env"]["NODESTAGE_DATA_MY_LABELS"] == paths["my-labels"]
        assert set(seen["files"]) - {"__pycache__"} == {"helper.py", "run.py"}
    assert read_tree(project.output / "logs")["0001/rank-2.log"] == b"hello from 2\n"
    assert project.leftovers() == []

    run = api.latest_run()
    steps = ("probe", "stage images, my-labels on", "train", "checkpoint", "clean")
    expected = {f"{step} {node}" for step in steps for node in "ab"}
    expected |= {"allocate", "connect", "inspect output", "claim output", "report"}
    wait_for(lambda: {task["name"] for task in api.tasks(run)} == expected, 30, "the task runs")
    wait_for(lambda: "[b rank 2] hello from 2" in api.log(run), 30, "the ranks' log")


@pytest.mark.parametrize(("launcher", "nodes"), [("none", ["a", "b"]), ("head", ["a"])])
def test_other_launchers(project, launcher, nodes):
    project.script("(notes / f'{node}{os.getpid()}').touch()", launcher=launcher).train()
    assert sorted(note.name[0] for note in project.notes.iterdir()) == nodes


def test_a_failure_shows_the_first_traceback_and_leaves_no_process(project):
    project.dataset("labels", "dropped", keep=False).script(
        """
        import subprocess
        subprocess.Popen(["setsid", "-f", "sleep", "600"])
        if rank == 2:
            print("ValueError: the real cause")
            (notes / "raised").touch()
            time.sleep(1)
            sys.exit(3)
        until((notes / "raised").exists)
        sys.exit("Connection closed by peer") if rank else time.sleep(600)
        """
    )
    with pytest.raises(NodestageError, match=r"b: rank 2 exited with code 3(.|\n)*the real cause"):
        project.train()
    assert project.leftovers() == []
    assert [e.source for e in project.step(ListCache()).entries] == [f"{project.folder}/images"]


def test_a_program_that_is_not_there_is_named_and_not_restarted(project):
    project.script("", restarts=2, command=["no-such-program"])
    with pytest.raises(NodestageError, match="cannot start 'no-such-program'"):
        project.train()
    assert len(list(project.output.glob("records/*.claim.json"))) == 1


def test_missing_gpus_are_an_error_before_anything_is_copied(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    project.set(cluster={"gpus": True}).script("")
    with pytest.raises(NodestageError, match="one GPU each, and 0 are visible"):
        project.train()
    assert project.cache_entries() == []
    assert project.set(train={"device": "cpu"}).train()["status"] == "completed"


def test_a_missing_extra_is_named(project):
    python = project.folder / "python"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"')
    python.chmod(0o755)
    project.set(cluster={"python": "./python"}, train={"model": "resnet18"}, output="out")
    with pytest.raises(NodestageError, match=r"needs torch, torchvision, DALI.*`trainer` extra"):
        project.train()


def test_secrets_reach_the_ranks_and_nothing_that_is_kept(project, api, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "planted-store-secret")
    monkeypatch.setenv("MY_TOKEN", "planted-own-secret")
    project.script(
        """
        print("keys:", env.get("AWS_SECRET_ACCESS_KEY"), env["API_TOKEN"])
        assert env["API_TOKEN"].endswith("-own-secret")
        (notes / "ready").touch()
        until((notes / "go").exists)
        """,
        env={"API_TOKEN": "${MY_TOKEN}"},
    )
    secret = "datasets.images.storage_options.secret=planted-on-the-command-line"
    process = project.start("run", "job.yaml", "--set", secret)
    project.wait_for_note("ready")
    mailboxes = {p: data for p, data in read_tree(project.state).items() if "bundles" not in p}
    assert "planted" not in str(mailboxes) + str(project.processes())
    (project.notes / "go").touch()
    assert project.finish(process)[0] == 0
    run = api.latest_run()
    kept = [read_tree(project.output), process.log.read_text(), api.get(f"/flow_runs/{run}")]
    assert "keys: *** ***" in api.log(run)
    assert "planted" not in str([*kept, api.log(run), project.cli("plan", "job.yaml")])

    project.set(cluster={"forward_credentials": False}).train(fresh=True)
    assert read_tree(project.output / "logs")["0002/rank-0.log"] == b"keys: None ***\n"


@pytest.mark.slow
def test_the_example_of_a_plain_ddp_script(project):
    places = ["cluster.scratch=scratch", "cluster.allow_filesystems=any", "output=out"]
    job = ROOT / "examples/own-script/job.yaml"
    code, result = project.cli("run", str(job), *(f"--set={place}" for place in places))
    assert code == 0 and result["checkpoint"].endswith("/epoch-3.pt")
    assert [commit["name"] for commit in project.commits()] == ["epoch-3.pt"]
