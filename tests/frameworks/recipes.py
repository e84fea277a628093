"""An example's job, run with faults under nodestage, and unbroken without it."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import yaml

from nodestage.system.files import remove_tree
from support import ROOT, free_ports, wait_for

STEPS, SAVE_EVERY = 60, 10  # in every example
PATIENCE_S = 600
SEED = os.environ.get("FRAMEWORKS_SEED", "0")
_ENV = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}


def last_save_before(step):
    return (step - 1) // SAVE_EVERY * SAVE_EVERY


class Recipe:
    """The job file and the script of `examples/NAME`, with `paced.py` in front of the script."""

    def __init__(self, project, name, without=None):
        self.project = project
        self.random = random.Random(f"{SEED} {name} {without}")
        self.files = project.output / "files"
        self._code = project.folder / "code"
        shutil.copytree(ROOT / "examples" / name, self._code)
        shutil.copy(Path(__file__).with_name("paced.py"), self._code)
        job = yaml.safe_load((self._code / "job.yaml").read_text())
        self._arguments = job["train"]["command"][1:]
        if without:
            self._arguments.remove(without)
        self._env = {**job["train"].get("env", {}), **_ENV, "TEST_NOTES": str(project.notes)}
        command = ["python", "paced.py", *self._arguments]
        train = {**job["train"], "code": "code", "command": command, "env": self._env}
        project.set(cluster=job["cluster"], train=train, output="out")

    def train_unbroken(self):
        """Run two ranks on one shared folder, with no nodestage, and return that folder."""
        folder = self.project.folder / "unbroken"
        values = {"checkpoints": folder, "cluster.nodes": 2, "node.ranks": 1}
        words = [word for word in self._arguments if isinstance(word, str)]
        for name, value in values.items():
            words = [word.replace(f"{{{name}}}", str(value)) for word in words]
        env = os.environ | self._env
        env |= {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_ports(1)[0]),
            "GLOO_SOCKET_IFNAME": "lo",
            "WORLD_SIZE": "2",
            "LOCAL_WORLD_SIZE": "1",
            "LOCAL_RANK": "0",
        }
        ranks = [
            subprocess.Popen(
                [sys.executable, "paced.py", *words],
                cwd=self._code,
                env=env | {"RANK": rank, "GROUP_RANK": rank},
                start_new_session=True,
            )
            for rank in "01"
        ]
        self.project.started += ranks
        assert [rank.wait(PATIENCE_S) for rank in ranks] == [0, 0]
        return folder

    def train_with_faults(self, cancel_at, preempt_at=None):
        """Kill a rank, preempt a node, cancel, and finish on empty disks. Return the result.

        The kill comes once the first save is durable, and from 1 ms to 1 s after the step that
        leads to the second: before that save, within it or after it.
        """
        kill = {"kill_at": 2 * SAVE_EVERY, "victim": self.random.randrange(2)}
        kill |= {"delay_s": 10 ** self.random.uniform(-3, 0), "stop_at": 3 * SAVE_EVERY - 1}
        attempts = [{"pause_at": SAVE_EVERY + 1, **kill}]
        attempts += [{"stop_at": step} for step in (preempt_at, cancel_at) if step]
        project, plan = self.project, json.dumps(dict(enumerate(attempts, 1)))
        (project.notes / "plan.json").write_text(plan)
        print(plan, file=sys.stderr)

        run = project.start("run", "job.yaml")
        self._wait(run, lambda: any(project.output.glob("checkpoints/*.json")))
        (project.notes / "go").touch()
        if preempt_at:
            self._wait_until_stopped(run, 2)
            project.kill_agent(self.random.choice("ab"), signal.SIGTERM)
        self._wait_until_stopped(run, len(attempts))
        os.killpg(run.pid, signal.SIGINT)
        assert self._finish(run)["status"] == "cancelled", run.log.read_text()

        remove_tree(project.scratch)
        run = project.start("run", "job.yaml")
        result = self._finish(run)
        assert result["status"] == "completed", run.log.read_text()
        assert project.leftovers() == []
        return result

    def resumed_from(self):
        """Return the step that each attempt after the first went on from, on both ranks."""
        notes, starts = self.project.notes, []
        for attempt in range(1, len(list(notes.glob("steps-[0-9]-0"))) + 1):
            steps = [(notes / f"steps-{attempt}-{rank}").read_text().split() for rank in "01"]
            assert steps[0][0] == steps[1][0]
            starts.append(int(steps[0][0]) - 1)
        assert starts[0] == 0 and int(steps[0][-1]) == int(steps[1][-1]) == STEPS
        return starts[1:]

    def _wait(self, run, condition):
        wait_for(lambda: condition() or run.poll() is not None, PATIENCE_S, run.log.read_text)
        assert run.poll() is None, run.log.read_text()

    def _wait_until_stopped(self, run, attempt):
        notes = [self.project.notes / f"waiting-{attempt}-{rank}" for rank in "01"]
        self._wait(run, lambda: all(note.exists() for note in notes))

    def _finish(self, run):
        return json.loads(run.communicate(timeout=PATIENCE_S)[0])
