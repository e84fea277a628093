"""The four back ends, as a trial sets them up, looks into them and breaks them."""

import compileall
import contextlib
import os
from pathlib import Path

from nodestage.clusters.bundle import build_bundle
from nodestage.system.files import remove_tree
from support import wait_for
from support.kubernetes_lab import IMAGE, OPEN_NAMESPACE, KubernetesLab, Refused
from support.lab import call, stock_python
from support.slurm_lab import SlurmLab

MARK = "CHAOS_TRIAL"  # in the environment of every process that a trial starts, on any host


class Local:
    nodes = ("a", "b", "c")

    def __init__(self, folder):
        self.env = {}
        self._bundles = folder / "bundles"
        build_bundle().write_to(self._bundles / build_bundle().digest)
        compileall.compile_dir(self._bundles, quiet=2)

    def share_bundles(self, state):
        """Or each trial's agents would compile theirs anew."""
        state.mkdir(mode=0o700)
        (state / "bundles").symlink_to(self._bundles)

    def cluster(self, trial):
        return {"scratch": str(trial.folder / "scratch")}

    def scratch(self, trial, node):
        """As the node knows it."""
        return trial.folder / "scratch" / node

    def seen(self, trial, node):
        """The same folder as this process reaches it."""
        return self.scratch(trial, node)

    def on(self, node, *command):
        call(*command)

    def mailboxes(self, trial):
        return [*trial.folder.glob("state/allocations/*")]

    def listed(self, trial):
        """What the scheduler holds of the trial, as any of its users may read it."""
        return ""

    def wipe(self, trial):
        for node in trial.nodes:
            with contextlib.suppress(OSError):
                remove_tree(self.seen(trial, node))


class Ssh(Local):
    nodes = SlurmLab.nodes

    def __init__(self, folder):
        super().__init__(folder)
        self.lab = SlurmLab(folder)

    def cluster(self, trial):
        return {
            "kind": "ssh",
            "python": stock_python(),
            "scratch": str(self.scratch(trial, None)),
            "ssh_options": self.lab.ssh_options,
            "setup": f"export {MARK}={trial.id}",
        }

    def scratch(self, trial, node):
        return Path("/mnt/nvme", trial.id)

    def seen(self, trial, node):
        pid = (self.lab.dir / "pid" / node).read_text().split()[0]
        return Path(f"/proc/{pid}/root{self.scratch(trial, node)}")

    def on(self, node, *command):
        self.lab.control("root", node, *command)

    def mailboxes(self, trial):
        return _of(trial, self.lab.dir.glob("home/.local/state/nodestage/*/ssh-*/*"))

    def crash(self, node):
        self.lab.control("cut", node)  # a host that loses power closes no connection
        self.lab.control("crash", node)

    def boot(self, node):
        self.lab.control("heal")
        self.lab.control("boot", node)
        self._wait_for_nodes()

    def cut(self, node):
        self.lab.control("cut", node)

    def heal(self, node):
        self.lab.control("heal")
        self._wait_for_nodes()

    def _wait_for_nodes(self):
        """Slurm keeps a node out of use that has rebooted, or whose job was slow to end."""

        def back():
            states = self.lab.user("sinfo", "-hN", "-p", "main", "-o", "%N %t").splitlines()
            out = [s.split()[0] for s in states if s.split()[1] not in ("idle", "mix", "alloc")]
            for node in out:
                resume = ("scontrol", "update", f"nodename={node}", "state=resume")
                self.lab.control("root", "login", *resume, check=False)
            return not out

        wait_for(back, 200, "Slurm's nodes")


class Slurm(Ssh):
    def cluster(self, trial):
        shared = "/mnt/shared/it's chaos"
        return {**super().cluster(trial), "kind": "slurm", "login": "login", "shared": shared}

    def mailboxes(self, trial):
        return _of(trial, self.lab.shared.glob("it's chaos/*/slurm/*"))

    def listed(self, trial):
        jobs = self.lab.user("squeue", "-h", "-o", "%all").splitlines()
        names = [trial.allocation, *(folder.name for folder in self.mailboxes(trial))]
        return "\n".join(job for job in jobs if any(name in job for name in names))

    def wipe(self, trial):
        for job in self.lab.user("squeue", "-h", "-o", "%A %j").splitlines():
            if trial.allocation in job:
                self.lab.user("scancel", job.split()[0], check=False)
        super().wipe(trial)


class Kubernetes(Local):
    nodes = KubernetesLab.nodes

    def __init__(self, folder):
        super().__init__(folder)
        self.lab = KubernetesLab()
        self.env = {"KUBECONFIG": str(self.lab.kubeconfig)}

    def cluster(self, trial):
        env = {MARK: trial.id, "AWS_EC2_METADATA_DISABLED": "true"}
        container = {"env": [{"name": name, "value": value} for name, value in env.items()]}
        return {
            "kind": "kubernetes",
            "context": OPEN_NAMESPACE,
            "image": IMAGE,
            "python": stock_python(),
            "host_path": str(self.scratch(trial, None)),
            "pod": {
                "metadata": {"labels": {"trial": trial.id}},
                "spec": {"containers": [container]},
            },
        }

    def scratch(self, trial, node):
        return Path("/var/lib/nvme/host", trial.id)

    def seen(self, trial, node):
        pid = (self.lab.dir / f"state/{node}.pid").read_text().split()[0]
        return Path(f"/proc/{pid}/root{self.scratch(trial, node)}")

    def on(self, node, *command):
        self.lab.on(node, *command)

    def mailboxes(self, trial):
        return []  # they live and die with the pods

    def _objects(self, trial):
        found = self.lab.get("pods,jobs", "nodestage/run")
        return [each for each in found if trial.id in str(each)]

    def listed(self, trial):
        return "\n".join(f"{o['kind']} {o['metadata']['name']} {o}" for o in self._objects(trial))

    def crash(self, node):
        self.cut(node)
        self.lab.control("kill", node[-1])

    def boot(self, node):
        self.lab.control("start", node[-1])
        self._wait_for_nodes()

    def cut(self, node):
        self.lab.control("exec", "ip", "link", "set", f"v{node[-1]}", "down")

    def heal(self, node):
        self.lab.control("exec", "ip", "link", "set", f"v{node[-1]}", "up")
        self._wait_for_nodes()

    def _wait_for_nodes(self):
        def answers(node):
            with contextlib.suppress(Refused):
                return self.lab.request("GET", f"/api/v1/nodes/{node}/proxy/pods")

        wait_for(lambda: all(map(answers, self.nodes)), 200, "the kubelets")
        wait_for(lambda: not any(n["spec"].get("taints") for n in self.lab.get("nodes")), 200)

    def wipe(self, trial):
        for each in self._objects(trial):
            name = f"{each['kind']}/{each['metadata']['name']}"
            self.lab.kubectl("delete", "-n", OPEN_NAMESPACE, name, "--wait=false", check=False)
        super().wipe(trial)


def _of(trial, allocations):
    """Those for training are named for `output`; others have its mark in their script."""

    def marked(folder):
        with contextlib.suppress(OSError):
            return any(trial.id in path.read_text() for path in folder.glob("*/start.sh"))

    return [each for each in allocations if each.name.startswith(trial.allocation) or marked(each)]


SITES = {"local": Local, "ssh": Ssh, "slurm": Slurm, "kubernetes": Kubernetes}


def marked_processes(trial):
    """Pid to arguments and environment. A lab's hosts and pods all show in this /proc."""
    found, mark = {}, f"{MARK}={trial.id}\0".encode()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if mark in (env := Path(f"/proc/{pid}/environ").read_bytes()):
                argv = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
                pairs = (each.partition("=") for each in os.fsdecode(env).split("\0"))
                found[int(pid)] = argv, {name: value for name, _, value in pairs}
    return found
