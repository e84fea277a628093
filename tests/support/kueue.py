"""A stand-in for Kueue's handling of pod groups, after the source of its release 0.19.

The order of `_reconcile` is that of ReconcileGenericJob in pkg/controller/jobframework, and the
rules are those of pkg/controller/jobs/pod. There is quota for one Workload at a time. Pod sets,
flavors and replacement pods are left out.
"""

import base64
import contextlib
import http.server
import json
import ssl
import threading

from support import wait_for
from support.kubernetes_lab import HUB, IMAGE, NAMESPACE, Refused

GROUP = "kueue.x-k8s.io"
GATE, POD_FINALIZER, IN_USE = (f"{GROUP}/{n}" for n in ("admission", "managed", "resource-in-use"))
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
WORKLOADS = f"/apis/{GROUP}/v1beta2/namespaces/{NAMESPACE}/workloads"
HOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"


class Webhook(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        added = {"/metadata/finalizers": [POD_FINALIZER], "/spec/schedulingGates": [{"name": GATE}]}
        patch = [{"op": "add", "path": path, "value": value} for path, value in added.items()]
        review["response"] = {
            "uid": review.pop("request")["uid"],
            "allowed": True,
            "patchType": "JSONPatch",
            "patch": base64.b64encode(json.dumps(patch).encode()).decode(),
        }
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(review).encode())

    def log_message(self, *_):
        pass


def has_ended(pod):
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def is_deleted(item):
    return "deletionTimestamp" in item["metadata"]


def is_runnable(pod):
    return pod["status"]["phase"] != "Failed" and (not is_deleted(pod) or "nodeName" in pod["spec"])


def is_suspended(pod):
    return has_ended(pod) or "schedulingGates" in pod["spec"]


class Kueue:
    def __init__(self, lab):
        self.admits = True
        self.endings = {}  # by Workload: "finished", "deleted" or "orphaned"
        self.trainings = []  # the Workloads that train, in order
        self._lab = lab
        self._holder = None  # the Workload that has the quota
        self._evicted = set()

    def workloads(self):
        return self._lab.request("GET", WORKLOADS)["items"]

    def preempt(self):
        self._evicted.add(self._holder)

    def _run(self, stop):
        while not stop.wait(0.4):
            with contextlib.suppress(Refused):  # something changed meanwhile
                workloads = {each["metadata"]["name"]: each for each in self.workloads()}
                groups = {name: [] for name in workloads}
                for pod in self._lab.request("GET", PODS)["items"]:
                    if name := pod["metadata"].get("labels", {}).get(f"{GROUP}/pod-group-name"):
                        groups.setdefault(name, []).append(pod)
                for name, pods in groups.items():
                    self._reconcile(name, pods, workloads.get(name))

    def _reconcile(self, name, pods, workload):
        if not pods:
            return self._end(workload, "orphaned")
        notes = [pod["metadata"]["annotations"] for pod in pods]
        total = int(notes[0][f"{GROUP}/pod-group-total-count"])
        unretriable = any(note.get(f"{GROUP}/retriable-in-group") == "false" for note in notes)
        succeeded = sum(pod["status"]["phase"] == "Succeeded" for pod in pods)
        if workload and is_deleted(workload):
            self._stop(pods, "WorkloadDeleted")
            self._finalize(pods)
            self._end(workload, "deleted")
        elif succeeded == total or (unretriable and all(map(has_ended, pods))):
            self._finalize(pods)
            self._end(workload, "finished")
        elif workload is None:
            if not any(map(is_suspended, pods)):
                self._stop(pods, "NoMatchingWorkload")
            if not any(pod["status"]["phase"] == "Running" for pod in pods):
                self._finalize(pod for pod in pods if not is_runnable(pod))
                if sum(map(is_runnable, pods)) >= total:
                    self._create(name, pods)
        elif name in self._evicted:
            self._stop(pods, "WorkloadEvictedDueToPreempted")
        elif self.admits and self._holder in (None, name):
            self._holder = name
            for pod in pods:
                if "schedulingGates" in pod["spec"] and not is_deleted(pod):
                    self._patch(PODS, pod, {"spec": {"schedulingGates": None}})
        return None

    def _create(self, name, pods):
        owners = [
            {"apiVersion": "v1", "kind": "Pod", **{k: pod["metadata"][k] for k in ("name", "uid")}}
            for pod in pods
        ]
        metadata = {"name": name, "finalizers": [IN_USE], "ownerReferences": owners}
        head = {"apiVersion": f"{GROUP}/v1beta2", "kind": "Workload"}
        self._lab.request("POST", WORKLOADS, {**head, "metadata": metadata})
        if owners[0]["name"].startswith("nodestage-train-"):
            self.trainings.append(name)

    def _stop(self, pods, reason):
        target = {"type": "TerminationTarget", "status": "True", "reason": reason}
        for pod in pods:
            if not is_deleted(pod) and (reason == "WorkloadDeleted" or not is_suspended(pod)):
                path = f"{PODS}/{pod['metadata']['name']}"
                change = {"status": {"conditions": [target]}}
                self._lab.request("PATCH", f"{path}/status", change, "strategic-merge")
                self._lab.request("DELETE", path)

    def _finalize(self, pods):
        for pod in pods:
            if pod["metadata"].get("finalizers"):
                self._patch(PODS, pod, {"metadata": {"finalizers": None}})

    def _end(self, workload, how):
        if workload and (name := workload["metadata"]["name"]) not in self.endings:
            self._patch(WORKLOADS, workload, {"metadata": {"finalizers": None}})
            self.endings[name] = how
            self._holder = None if self._holder == name else self._holder

    def _patch(self, path, item, change):
        change.setdefault("metadata", {})["uid"] = item["metadata"]["uid"]
        self._lab.request("PATCH", f"{path}/{item['metadata']['name']}", change)


@contextlib.contextmanager
def running(lab):
    """Register the webhook with the lab's API server, and run the controller."""
    lab.define("Workload", GROUP, "v1beta2")
    pki, stop, kueue = lab.dir / "state/pki", threading.Event(), Kueue(lab)
    server = http.server.ThreadingHTTPServer((HUB, 0), Webhook)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pki / "api.crt", pki / "api.key")
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    hook = {
        "name": f"mpod.{GROUP}",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {
            "url": f"https://{HUB}:{server.server_port}/",
            "caBundle": base64.b64encode((pki / "ca.crt").read_bytes()).decode(),
        },
        "objectSelector": {
            "matchExpressions": [{"key": f"{GROUP}/queue-name", "operator": "Exists"}]
        },
        "rules": [
            {
                "operations": ["CREATE"],
                "apiGroups": [""],
                "apiVersions": ["v1"],
                "resources": ["pods"],
            }
        ],
    }
    controller = threading.Thread(target=kueue._run, args=(stop,), daemon=True)
    threading.Thread(target=server.serve_forever, args=(0.2,), daemon=True).start()
    controller.start()
    lab.request("POST", HOOKS, {"metadata": {"name": "kueue"}, "webhooks": [hook]})
    probe = {
        "metadata": {"name": "probe", "labels": {f"{GROUP}/queue-name": "any"}},
        "spec": {"containers": [{"name": "probe", "image": IMAGE}]},
    }
    try:
        dry_run = "/api/v1/namespaces/default/pods?dryRun=All"
        wait_for(lambda: "schedulingGates" in lab.request("POST", dry_run, probe)["spec"])
        yield kueue
    finally:
        stop.set()
        controller.join()
        lab.request("DELETE", f"{HOOKS}/kueue")
        server.shutdown()
        server.server_close()
        for path in (PODS, WORKLOADS):  # so that a failure does not spoil the next test
            for item in lab.request("GET", path)["items"]:
                with contextlib.suppress(Refused):
                    kueue._patch(path, item, {"metadata": {"finalizers": None}})
                    if "schedulingGates" in item.get("spec", {}):
                        lab.request("DELETE", f"{path}/{item['metadata']['name']}")
        lab.request("DELETE", WORKLOADS)
