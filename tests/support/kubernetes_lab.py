"""The Kubernetes lab. nodestage gets the account of rbac.yaml; the tests are administrators."""

import gc
import json
import socket
import sys
from pathlib import Path

import urllib3
import yaml

from support import ROOT, wait_for
from support.lab import call, setting

SCRIPT = ROOT / "tests/labs/k8s-lab.sh"
DEPLOYMENTS = ROOT / "deployments/kubernetes"
IMAGE = "lab.local/base:1"  # its user is root
NAMESPACE = "training"  # enforces Pod Security `restricted`
OPEN_NAMESPACE = "open"  # allows host paths, and may list nodes
HUB = "10.77.0.1"  # the API server, and the tests
_PATHS = {"pods": "/api/v1", "nodes": "/api/v1", "pvc": "/api/v1", "jobs": "/apis/batch/v1"}


class Refused(Exception):
    pass


class KubernetesLab:
    nodes = ("node1", "node2", "node3")
    interface = "eth0"

    def __init__(self):
        self.dir = setting("LAB_DIR")
        self.claims = {node: f"nodestage-local-{node}" for node in self.nodes}
        self.kubeconfig = self.dir / "state/users.conf"
        pki = self.dir / "state/pki"
        keys = {"cert_file": pki / "admin.crt", "key_file": pki / "admin.key"}
        self._pool = urllib3.HTTPSConnectionPool(
            HUB, 443, timeout=60, maxsize=8, ca_certs=pki / "ca.crt", **keys
        )
        if not self.kubeconfig.exists():
            self._set_up()

    def _set_up(self):
        for node, gpus in zip(self.nodes, "211", strict=True):
            self.on(node, "mkdir", "-p", "/var/lib/nvme/claim")
            self.on(node, "mkdir", "-p", "-m", "1777", "/var/lib/nvme/host")
            self.patch("node", node, {"status": {"capacity": {"nvidia.com/gpu": gpus}}}, "status")
        config = yaml.safe_load((self.dir / "state/admin.conf").read_text())
        config.update(users=[], contexts=[], **{"current-context": NAMESPACE})
        for name, level in ((NAMESPACE, "restricted"), (OPEN_NAMESPACE, "privileged")):
            labels = {"pod-security.kubernetes.io/enforce": level}
            self.apply(
                {
                    "apiVersion": "v1",
                    "kind": "Namespace",
                    "metadata": {"name": name, "labels": labels},
                }
            )
            self.kubectl("apply", "-n", name, "-f", DEPLOYMENTS / "rbac.yaml")
            token = self.kubectl("create", "token", "nodestage", "-n", name, "--duration=72h")
            config["users"].append({"name": name, "user": {"token": token.strip()}})
            context = {"cluster": "lab", "user": name, "namespace": name}
            config["contexts"].append({"name": name, "context": context})
        self.kubectl("apply", "-f", DEPLOYMENTS / "rbac-optional.yaml")
        bind = [
            "--clusterrole=nodestage-read-nodes",
            f"--serviceaccount={OPEN_NAMESPACE}:nodestage",
        ]
        self.kubectl("create", "clusterrolebinding", "read-nodes", *bind, check=False)
        self.make_volumes("/var/lib/nvme/claim", self.nodes, "nodestage-local")
        wait_for(lambda: "".join(self.node_gpus()) == "211", 60, "the nodes' GPUs")
        self.kubeconfig.write_text(yaml.safe_dump(config))

    def node_gpus(self):
        return [n["status"]["allocatable"].get("nvidia.com/gpu", "") for n in self.get("nodes")]

    def make_volumes(self, path, nodes, name):
        where = ["--nodes", ",".join(nodes), "--path", path, "--namespace", NAMESPACE]
        self.apply(call(sys.executable, "-m", "nodestage", "volumes", *where, "--name", name))

        def all_bound():
            return all(claim["status"]["phase"] == "Bound" for claim in self.get("pvc"))

        wait_for(all_bound, 60, "the claims to bind")

    def define(self, kind, group, version, published=None):
        """A custom resource of any shape, or as the CRD in the file `published` has it."""
        schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        served = {"name": version, "served": True, "storage": True, "subresources": {"status": {}}}
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": f"{kind.lower()}s"},
            "versions": [{**served, "schema": {"openAPIV3Schema": schema}}],
        }
        name = f"{kind.lower()}s.{group}"
        head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        own = {**head, "metadata": {"name": name}, "spec": spec}
        self.apply(Path(published).read_text() if published else own, "--server-side")
        self.kubectl("wait", "--for=condition=Established", f"crd/{name}")
        return name

    def control(self, *arguments, **options):
        return call(SCRIPT, *arguments, **options)

    def on(self, node, *command, **options):
        return self.control("node", node[-1], *command, **options)

    def kubectl(self, *arguments, **options):
        return call(self.dir / "state/bin/kubectl", "-n", NAMESPACE, *arguments, **options)

    def apply(self, item, *flags):
        text = item if isinstance(item, str) else json.dumps(item)
        return self.kubectl("apply", "-f", "-", *flags, input=text)

    def patch(self, kind, name, change, part=None, how="merge"):
        flags = [f"--subresource={part}"] if part else []
        self.kubectl("patch", kind, name, f"--type={how}", "-p", json.dumps(change), *flags)

    def request(self, method, path, body=None, patch="merge"):
        """For whatever is polled: a run of kubectl costs more than the server's answer."""
        kind = f"application/{patch}-patch+json" if method == "PATCH" else "application/json"
        data = body and json.dumps(body)
        response = self._pool.request(method, path, body=data, headers={"Content-Type": kind})
        if response.status >= 300:
            raise Refused(response.data.decode())
        return response.json()

    def get(self, kinds, label=""):
        """List the objects of these kinds in all namespaces, or those that have the label."""
        found = []
        for kind in kinds.split(","):
            name = "persistentvolumeclaims" if kind == "pvc" else kind
            listed = self.request("GET", f"{_PATHS[kind]}/{name}?labelSelector={label}")
            found += [{**o, "kind": listed["kind"].removesuffix("List")} for o in listed["items"]]
        return found

    def pods(self, purpose=""):
        """Ours, by node name."""
        found = self.get("pods", "nodestage/run")
        ours = [p for p in found if p["metadata"]["name"].startswith(f"nodestage-{purpose}")]
        return sorted(ours, key=lambda pod: pod["spec"].get("nodeName", ""))

    def kill(self, node, text):
        listed = self.on(node, "ps", "-ww", "-U", "1000", "-o", "pid=,args=").splitlines()
        word = text.decode().replace("\0", " ")
        self.on(node, "kill", "-KILL", *(line.split()[0] for line in listed if word in line))

    def break_connections(self):
        """Shut this process's connections to the API server, websockets and all."""
        broken = []
        for each in gc.get_objects():
            try:
                if type(each).__name__ == "SSLSocket" and each.getpeername()[1] == 443:
                    socket.socket.shutdown(each, socket.SHUT_RDWR)
                    broken.append(each)
            except OSError:
                continue
        return len(broken) >= len(self.nodes)

    def _ours_on_disks(self, pattern):
        pids = [(self.dir / f"state/{node}.pid").read_text().split()[0] for node in self.nodes]
        return [
            path for pid in pids for path in Path(f"/proc/{pid}/root/var/lib/nvme").glob(pattern)
        ]

    def leftovers(self):
        objects = [o["metadata"]["name"] for o in self.get("pods,jobs", "nodestage/run")]
        return [*objects, *map(str, self._ours_on_disks("*/nodestage-*/runs/*"))]

    def wipe(self):
        for namespace in {
            o["metadata"]["namespace"] for o in self.get("jobs,pods", "nodestage/run")
        }:
            self.kubectl("delete", "-n", namespace, "jobs,pods", "-l", "nodestage/run", "--force")
        call("rm", "-rf", *self._ours_on_disks("*/nodestage-*"))
