"""A user's folder with a job file in it, and the ways to run that job."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

from nodestage.control.allocation import Allocation
from nodestage.control.network import connect_nodes
from nodestage.control.plan import plan_training, plan_upkeep
from nodestage.errors import NodestageError
from nodestage.protocol.events import Notice
from nodestage.protocol.restarts import Restarts
from nodestage.protocol.steps import AwaitResult, ClaimOutput, Probe, RunRanks, Stage, StageAll
from nodestage.spec import load_job
from support import processes_under, wait_for
from support.forking import ForkedCommand

NODESTAGE = [sys.executable, "-m", "nodestage"]
_PRELUDE = """\
import json, os, sys, time
from pathlib import Path
env = os.environ
node, rank = env["NODESTAGE_NODE"], int(env.get("RANK", -1))
checkpoints, resume = Path(env["NODESTAGE_CHECKPOINTS"]), env["NODESTAGE_RESUME"]
output, notes = Path(env["TEST_OUTPUT"]), Path(env["TEST_NOTES"])
def until(condition):
    while not condition():
        time.sleep(0.05)
def committed(count):
    until(lambda: len(list(output.glob("checkpoints/*.json"))) >= count)
"""


class Project:
    def __init__(self, folder, state):
        self.folder = folder
        self.state = state
        self.file = folder / "job.yaml"
        self.scratch = folder / "scratch"
        self.output = folder / "out"
        self.notes = folder / "notes"  # where scripts and tests leave word for each other
        self.notes.mkdir(parents=True)
        self.started = []
        self.job = {
            "cluster": {"nodes": "a:1", "scratch": "scratch", "gpus": False},
            "datasets": {},
        }
        self.set(cluster={"allow_filesystems": "any"})

    def set(self, **blocks):
        for key, value in blocks.items():
            merge = isinstance(value, dict)
            self.job[key] = {**self.job.get(key, {}), **value} if merge else value
        self.file.write_text(yaml.safe_dump(self.job, allow_unicode=True))
        return self

    def dataset(self, source, name="data", **keys):
        return self.set(
            datasets={name: {"source": source if type(source) is list else str(source), **keys}}
        )

    def script(self, body, *arguments, **keys):
        (self.folder / "code").mkdir(exist_ok=True)
        (self.folder / "code/run.py").write_text(_PRELUDE + textwrap.dedent(body))
        env = {
            "TEST_OUTPUT": str(self.output),
            "TEST_NOTES": str(self.notes),
            **keys.pop("env", {}),
        }
        train = {"code": "code", "command": ["python", "run.py", *arguments], "env": env}
        return self.set(train={**train, "checkpoint_settle": 0.4, **keys}, output="out")

    @contextlib.contextmanager
    def agents(self):
        """Real agents from the bundle, without Prefect."""
        agents = Allocation(plan_upkeep(load_job(str(self.file), training=False), "stage"))
        try:
            agents.open()
            yield agents
        finally:
            agents.release()

    def step(self, step):
        """Have a new agent on node `a` do one step, and return its reply."""
        with self.agents() as agents:
            agents.ask("a", Probe())
            return agents.ask("a", step)

    def stage(self, name="data"):
        return self.step(Stage(name))

    def stage_together(self, name="data", meanwhile=None):
        """Return each node's StagedDataset, or its error."""

        def stage(node):
            try:
                return agents.ask(node, Stage(name), heard.append)
            except NodestageError as error:
                return error

        heard = []
        with self.agents() as agents, ThreadPoolExecutor(len(agents.nodes)) as pool:
            connect_nodes(agents)
            copies = pool.map(stage, agents.nodes)
            if meanwhile:
                meanwhile()
            copies = list(copies)
        self.notices = [event.text for event in heard if isinstance(event, Notice)]
        return copies

    def attempt(self, meanwhile=None, continuation=None):
        """Run the job in one allocation, without Prefect. Return its last attempt's result.

        `meanwhile` is called with the agents. What they say is in `notices`, and the figures of
        their first restore in `restores`.
        """

        def follow(node):
            restores[node] = agents.ask(node, RunRanks(rendezvous), heard.append).restore
            return agents.ask(node, AwaitResult(), heard.append)

        job = load_job(str(self.file), training=True)
        heard, restores, agents = [], {}, Allocation(plan_training(job, continuation=continuation))
        with ThreadPoolExecutor(64) as pool:
            try:
                agents.open()
                connect_nodes(agents)
                self.staging_began = time.time()
                self.staged = agents.ask_all(lambda _: StageAll())
                claim = ClaimOutput(
                    agents.place, self.staged[0], None, Restarts(job.train.restarts, True)
                )
                rendezvous = agents.ask(agents.nodes[0], claim, heard.append)
                results = pool.map(follow, agents.nodes)
                if meanwhile:
                    meanwhile(agents)
                result, *_ = results
            finally:
                agents.release()
        self.notices = [event.text for event in heard if isinstance(event, Notice)]
        self.restores = [restores[node] for node in agents.nodes]
        return result

    def train(self, **parameters):
        from nodestage.flows import train

        return train(str(self.file), **parameters)

    def start(self, *arguments, env=None):
        """The command line in the background. `finish` returns its exit code and JSON.

        With `env` it starts cold, in a new interpreter, as imports may read the variables.
        """
        log, arguments = self.folder / f"stderr-{len(self.started)}.log", [*arguments, "--json"]
        with log.open("w") as stderr:
            if env is None:
                process = ForkedCommand(arguments, self.folder, stderr)
            else:
                process = subprocess.Popen(
                    [*NODESTAGE, *arguments],
                    cwd=self.folder,
                    env=env,
                    stdout=subprocess.PIPE,
                    stderr=stderr,
                    start_new_session=True,
                    preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
                )
        process.log = log
        self.started.append(process)
        return process

    def finish(self, process):
        stdout, _ = process.communicate(timeout=300)
        assert "Traceback" not in process.log.read_text() or process.returncode, (
            process.log.read_text()
        )
        assert stdout, process.log.read_text()
        return process.returncode, json.loads(stdout)

    def cli(self, *arguments, env=None):
        return self.finish(self.start(*arguments, env=env))

    def wait_for_note(self, name):
        wait_for((self.notes / name).exists, 120, f"the note {name}")

    def commits(self):
        records = sorted(self.output.glob("checkpoints/*.json"))
        return [json.loads(record.read_text()) for record in records]

    def processes(self):
        return processes_under(self.state)

    def kill_agent(self, node, number=signal.SIGKILL):
        (pid,) = [p for p, argv in self.processes().items() if argv[2:5:2] == ["agent", node]]
        os.kill(pid, number)
        return pid

    def cache_entries(self):
        return sorted(self.scratch.glob("*/nodestage-*/datasets/*"))

    def leftovers(self):
        """Whatever a run should not leave: its processes, its folders and its allocation."""
        folders = [*self.scratch.glob("*/*/runs/*"), *self.scratch.glob("*/*/trash/*")]
        return [*self.processes().values(), *folders, *Path(self.state).glob("allocations/*")]

    def close(self):
        for process in self.started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
