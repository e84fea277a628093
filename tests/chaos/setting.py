"""One trial's job, servers and disks."""

import contextlib
import json
import random
import shutil
import signal
import socket
import threading
from base64 import b64encode
from pathlib import Path

import yaml

from chaos import ranks
from chaos.gate import Gate
from chaos.orchestrators import Command, Deployed, Server
from chaos.sites import MARK, marked_processes
from nodestage.control.plan import training_name
from nodestage.system.processes import send_signal
from support import HOST
from support.data import archive_bytes, picture
from support.lab import call
from support.web import Web

_STAGING_S = 2.0
_COLOURS = ("red", "green", "blue")
RECIPE = {"model": "nodestage.trainer.small:small_cnn", "image_size": 16, "batch_size": 8}
RECIPE |= {"epochs": 6, "checkpoint_every": 10}


def _dataset(scenario):
    if scenario.trainer:
        names = [f"{'val' if n < 12 else 'train'}/{_COLOURS[n % 3]}/{n}.png" for n in range(172)]
        return {name: picture(_COLOURS[n % 3], seed=n) for n, name in enumerate(names)}
    rng = random.Random(scenario.seed)
    several_parts = "folder" not in scenario.source and scenario.phase == "staging"
    count, size = (1100, 300) if several_parts else (12, 40_000)
    return {f"d {n % 3}/é{n}": rng.randbytes(rng.randrange(size)) for n in range(count)}


class Setting(contextlib.ExitStack):
    def __init__(self, campaign, scenario):
        super().__init__()
        self.campaign, self.scenario, self.site = campaign, scenario, campaign.site
        self.id = f"{campaign.id}-{scenario.seed}-{scenario.fault.replace(' ', '-')}"
        self.folder = campaign.folder / self.id
        self.nodes = self.site.nodes[: len(scenario.ranks)]
        self.victim = self.nodes[scenario.victim]
        self.files = _dataset(scenario)
        self.secret = f"{campaign.secret}-{scenario.seed}"
        self.server, self.driver = campaign.server, None
        on_s3 = f"s3://{campaign.s3.BUCKET}/{self.id}/out"
        self.output_url = on_s3 if scenario.output == "s3" else str(self.folder / "out")
        self.allocation = training_name(self.output_url)
        self.gates = {}
        self.starts, self.step = [], 0  # as rank 0 tells of them
        self._commands = 0

    def prepare(self):
        (self.folder / "tmp").mkdir(parents=True)
        (self.folder / "code").mkdir()
        shutil.copy(ranks.__file__, self.folder / "code")
        self._make_disks()
        self.site.share_bundles(self.folder / "state")
        if self.scenario.fault == "kill server":
            self.server = Server(self.folder / "prefect", like=self.server)
            self.callback(self.server.kill)
            self.server.start()
        api = self.server.url
        if self.scenario.fault in ("cut server", "freeze server"):
            api = self._gate("server", api).url
        secrets = (
            "SOURCE_PASSWORD",
            "MY_TOKEN",
            "HF_TOKEN",
            "AWS_SESSION_NOTE_SECRET",
            "UNRELATED",
        )
        self.env = {
            **self.site.env,
            **self.campaign.s3.env,
            **{name: f"{self.secret}-{name.lower()}" for name in secrets},
            MARK: self.id,
            "PREFECT_API_URL": api,
            "NODESTAGE_STATE_DIR": str(self.folder / "state"),
            "TMPDIR": str(self.folder / "tmp"),
        }
        (self.folder / "job.yaml").write_text(yaml.safe_dump(self._job(), allow_unicode=True))
        self.callback(lambda: send_signal(marked_processes(self), signal.SIGKILL))

    def _make_disks(self):
        self.callback(self.site.wipe, self)
        for node in self.nodes:
            self.site.seen(self, node).mkdir(parents=True)
            self.site.seen(self, node).chmod(0o1777)
        small = ("mount", "-t", "tmpfs", "-o", "size=32m", "chaos")
        if self.scenario.fault == "fill scratch":
            self.site.on(self.victim, *small, disk := self.site.scratch(self, self.victim))
            self.callback(self.site.on, self.victim, "umount", "--lazy", disk)
        if self.scenario.fault == "fill output":
            (self.folder / "out").mkdir()
            call(*small, self.folder / "out")
            self.callback(call, "umount", "--lazy", self.folder / "out")

    def _gate(self, name, url, bytes_per_s=None):
        self.gates[name] = Gate(url, bytes_per_s)
        self.callback(self.gates[name].close)
        return self.gates[name]

    def _job(self):
        scenario = self.scenario
        nodes = dict(zip(self.nodes, scenario.ranks, strict=True))
        cluster = {"nodes": nodes, "gpus": False, "allow_filesystems": "any"}
        train = {"restarts": scenario.restarts, "keep_checkpoints": scenario.keep, "device": "cpu"}
        train |= {"checkpoint_replicas": scenario.replicas, "upload_every": scenario.upload_every_s}
        train["env"] = {"API_TOKEN": "${MY_TOKEN}", "CHAOS_NOTES": self._listen()}
        script = {"code": "code", "checkpoint_settle": 0.4, "stop_grace": 1}
        script["command"] = ["python", "ranks.py", "{data}", "{checkpoints}", "{resume}"]
        placement = "partition" if scenario.partition else "replicate"
        if scenario.stream:
            placement, train["env"]["CHAOS_STREAMS"] = "stream", "1"
        if scenario.stream == "window":
            cluster["cache_limit"] = "500kB" if scenario.trainer else "150kB"
        return {
            "name": f"it's {scenario}",
            "cluster": {**cluster, **self.site.cluster(self)},
            "datasets": {"data": {**self._source(), "placement": placement}},
            "train": {**train, **(RECIPE if scenario.trainer else script)},
            **self._output(),
        }

    def _source(self):
        kind, s3, files = self.scenario.source, self.campaign.s3, self.files
        name = "set/" if "folder" in kind else kind
        stored = {f"set/{path}": content for path, content in files.items()}
        stored = stored if name == "set/" else {name: archive_bytes(files, name[1:])}
        self.source_bytes = sum(map(len, stored.values()))
        bytes_per_s = self.source_bytes / _STAGING_S * (1 + 4 * (self.scenario.stream == "window"))
        if kind == "s3 folder":
            gate = self._gate("source", s3.endpoint, bytes_per_s)
            self.source_shown = s3.upload(f"{self.id}/set", files)
            return {"source": self.source_shown, "storage_options": {"endpoint_url": gate.url}}
        web = Web()
        self.callback(web.close)
        login = b64encode(f"me:{self.env['SOURCE_PASSWORD']}".encode()).decode()
        web.files, web.authorization = stored, f"Basic {login}"
        gate = self._gate("source", web.url, bytes_per_s)
        self.source_shown = gate.url
        return {"source": f"http://me:${{SOURCE_PASSWORD}}@{gate.address}/{name}"}

    def _output(self):
        options = {}
        if self.scenario.fault in ("cut output", "freeze output"):
            options["endpoint_url"] = self._gate("output", self.campaign.s3.endpoint).url
        return {"output": self.output_url, "output_options": options}

    def _listen(self):
        notes = self.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        notes.bind((HOST, 0))
        self.callback(lambda: notes.sendto(b"", notes.getsockname()))

        def hear():
            with contextlib.suppress(OSError):
                while words := notes.recv(64).split():
                    self.step = int(words[1])
                    self.starts += [self.step] * (words[0] == b"from")

        threading.Thread(target=hear, daemon=True).start()
        return f"{HOST}:{notes.getsockname()[1]}"

    def command(self, name):
        self._commands += 1
        stem = f"{self._commands}-{name}"
        command = Command([name, "job.yaml", "--json"], self.env, self.folder, stem)
        self.callback(command.close)
        return command

    def deploy(self):
        deployed = Deployed(self.server, self.id, self.env, self.folder)
        self.callback(deployed.close)
        return deployed

    def stored(self, folder="", suffix=""):
        """The files in `output`, read past any gate. One may be pruned meanwhile."""
        found, s3 = {}, self.campaign.s3
        on_path, root = self.scenario.output == "path", Path(self.output_url, folder)
        prefix = f"{self.id}/out/{folder}".rstrip("/")
        paths = [str(p.relative_to(root)) for p in root.rglob("*")] if on_path else s3.keys(prefix)
        for path in (path for path in paths if path.endswith(suffix)):
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                if on_path:
                    found[path] = (root / path).read_bytes()
                else:
                    found[path] = bytes(s3.store.get(f"{prefix}/{path}").bytes())
        return found

    def commits(self):
        records = self.stored("checkpoints", ".json")
        return [json.loads(records[path]) for path in sorted(records) if "/" not in path]
