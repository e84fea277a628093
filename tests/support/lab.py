"""Jobs on the labs that bin/test-lab starts. A web server carries signals to and from scripts."""

import contextvars
import json
import os
import subprocess
import textwrap
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nodestage.protocol.timing import Timing
from support import ROOT, wait_for
from support.project import Project

# For the `cluster` block of a test that waits for one of the job's time limits.
# TEST_TIME_SCALE=1 runs those tests with the limits that users get.
QUICK = {"time_scale": float(os.environ.get("TEST_TIME_SCALE", 0.25))}
QUICK_TIMING = Timing().scaled(QUICK["time_scale"])
# The least `start_timeout` that a sound node keeps. A kubelet that asks for a pod's claim before
# the API server knows whose pod it is gets a refusal, and asks again only 10 to 15 s later.
START_S = 30
SAMPLE = ROOT / "src/nodestage/demo/fashion-mnist-sample.tar.xz"
_PRELUDE = """\
import json, os, socket, subprocess, sys, time, urllib.request
from pathlib import Path
env = os.environ
node, rank = env["NODESTAGE_NODE"], int(env.get("RANK", -1))
checkpoints, resume = Path(env["NODESTAGE_CHECKPOINTS"]), env["NODESTAGE_RESUME"]
asked_to_save = Path(env["NODESTAGE_SAVE_FLAG"]).exists
def note(name):
    try:
        return bool(urllib.request.urlopen(f"{env['TEST_WEB']}/{name}", timeout=2))
    except OSError:
        return False
def until(condition):
    while not condition():
        time.sleep(0.2)
def report(**facts):
    (checkpoints / "report").mkdir(exist_ok=True)
    (checkpoints / "report" / f"{node}-{rank}").write_text(json.dumps(facts))
"""
# Saves when it is asked to, and finishes at the note `go` or once it has resumed.
STEADY = """
    note(f"ready-{node}")
    until(lambda: resume or asked_to_save() or note("go"))
    if rank == 0:
        (checkpoints / ("final" if resume or not asked_to_save() else "saved")).write_text("x")
"""


def setting(name):
    assert name in os.environ, "these tests need a lab: run them with bin/test-lab"
    return Path(os.environ[name])


def stock_python():
    return str(setting("LAB_TOOLS") / "stock/bin/python")


def call(*command, check=True, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done.stdout


def leaving_nothing(lab, project):
    """A fixture's body: yields the project, checks that the lab is clean, and wipes it."""
    try:
        yield project
        project.close()
        if project.tidy:
            wait_for(lambda: not lab.leftovers(), 15, lab.leftovers)
    finally:
        lab.wipe()


class LabProject(Project):
    def __init__(self, folder, state, s3, web, cluster):
        super().__init__(folder, state)
        self.s3, self.web = s3, web
        self.tidy = True  # a test that must leave something behind turns it off
        self.prefix = uuid.uuid4().hex
        self.job["cluster"] = {"python": stock_python(), **cluster}
        self.set()
        self._pool = ThreadPoolExecutor(2)

    def data(self, files):
        source = self.s3.upload(f"{self.prefix}/data", files)
        return self.dataset(source, storage_options=self.s3.options)

    def _with_output(self, **train):
        output = f"s3://{self.s3.BUCKET}/{self.prefix}/out"
        return self.set(
            train={"device": "cpu", **train}, output=output, output_options=self.s3.options
        )

    def script(self, body, *arguments, **keys):
        (self.folder / "code").mkdir(exist_ok=True)
        (self.folder / "code/run.py").write_text(_PRELUDE + textwrap.dedent(body))
        env = {"TEST_WEB": self.web.url, "OMPI_MCA_mpi_yield_when_idle": "1", **keys.pop("env", {})}
        usual = {"code": "code", "command": ["python", "run.py", *arguments], "env": env}
        return self._with_output(**{**usual, "checkpoint_settle": 30, **keys})

    def trainer(self, **keys):
        """The built-in trainer on the demo's real images."""
        source = self.s3.upload(self.prefix, {SAMPLE.name: SAMPLE.read_bytes()})
        self.dataset(f"{source}/{SAMPLE.name}", storage_options=self.s3.options)
        recipe = {"model": "nodestage.trainer.small:small_cnn", "image_size": 28, "batch_size": 64}
        return self._with_output(**{**recipe, "epochs": 2, **keys})

    def in_background(self):
        return self._pool.submit(contextvars.copy_context().run, self.train)

    def begin(self):
        """The training flow in a thread, once every node's script is running."""
        running = self.in_background()
        self.wait_until_ready(running.done)
        assert not running.done(), running.result()
        return running

    def wait_until_ready(self, given_up=bool):
        nodes = self.job["cluster"]["nodes"]
        count = nodes if isinstance(nodes, int) else len(nodes.split(","))

        def ready():
            return len({path for _, path in self.web.requests if "ready-" in path}) >= count

        wait_for(lambda: ready() or given_up(), 180, "the ranks")

    def go(self):
        self.web.files["go"] = b""

    def stored(self, path):
        return bytes(self.s3.store.get(f"{self.prefix}/out/{path}").bytes()).decode()

    def commits(self):
        keys = self.s3.keys(f"{self.prefix}/out/checkpoints")
        return [json.loads(self.stored(f"checkpoints/{k}")) for k in keys if "/" not in k]

    def reports(self):
        """What each rank gave to `report`, by `NODE-RANK`."""
        commit = self.commits()[-1]
        return {
            file["path"].partition("/")[2]: json.loads(
                self.stored(f"checkpoints/{commit['id']}/{file['path']}")
            )
            for file in commit["files"]
        }

    def close(self):
        self.go()
        self._pool.shutdown()
        super().close()
