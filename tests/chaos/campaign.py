"""Many trials on one back end, side by side, over one Prefect server and one S3 server."""

import contextlib
import os
import secrets
import threading
import time
import traceback
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from chaos import checks
from chaos.orchestrators import Server, warm_up
from chaos.sites import SITES
from chaos.trial import Trial
from nodestage.system.files import remove_tree
from support.servers import S3, minio_server


class Campaign(contextlib.ExitStack):
    def __init__(self, kind, folder):
        super().__init__()
        self.id, self.folder = secrets.token_hex(2), folder
        self.secret = f"planted-{secrets.token_hex(6)}"  # all secrets begin so
        self.trainer_weights = None
        self._kind = kind
        self._arguments = {}  # those of any process that showed a secret
        self._printed = False  # whether a rank has printed a secret

    def __enter__(self):
        warm_up()
        with contextlib.ExitStack() as stack:
            self.site = SITES[self._kind](self.folder)
            stack.enter_context(mock.patch.object(S3, "SECRET", f"{self.secret}-s3"))
            (self.folder / "s3").mkdir()
            self.s3 = stack.enter_context(minio_server(self.folder / "s3"))
            self.server = Server(self.folder / "prefect")
            stack.callback(self.server.kill)
            self.server.start()
            stack.callback((ended := threading.Event()).set)
            threading.Thread(target=self._watch_processes, args=(ended,), daemon=True).start()
            self.push(stack.pop_all())
        return self

    def _watch_processes(self, ended):
        while not ended.wait(1):
            for pid in filter(str.isdigit, os.listdir("/proc")):
                with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
                    if self.secret.encode() in (arguments := file.read()):
                        self._arguments[f"the arguments {arguments!r}"] = arguments

    def run(self, scenarios, at_once, report=lambda record: None):
        """A record of each trial. Those that take a node from all others come last, in turn."""

        def one(scenario):
            trial, began = Trial(self, scenario), time.monotonic()
            try:
                record = trial.run()
            except Exception:
                record = {"outcome": "unjudged", "problems": [traceback.format_exc()]}
            self._printed |= bool(trial.starts)
            record |= {"trial": str(scenario), "kind": scenario.kind, "seed": scenario.seed}
            record |= {"fault": scenario.fault, "took_s": round(time.monotonic() - began)}
            if record["problems"]:
                record["evidence"] = str(trial.folder)
            else:
                remove_tree(trial.folder)
            report(record)
            return record

        with ThreadPoolExecutor(at_once) as pool:
            records = list(pool.map(one, [s for s in scenarios if not s.needs_the_lab_alone]))
        return records + [one(s) for s in scenarios if s.needs_the_lab_alone]

    def leaks(self):
        """Prefect's database holds all logs, artifacts, parameters and flow runs' states."""
        database = {str(p): p.read_bytes() for p in Path(self.server.home).glob("*") if p.is_file()}
        if self._printed and not any(b"the token is ***" in text for text in database.values()):
            yield "the ranks' logs are not in Prefect's database, so the search proves nothing"
        login = b64encode(f"me:{self.secret}"[:21].encode()).decode()
        for marker in (self.secret, login):
            yield from checks.secrets_in(marker, database | self._arguments)
