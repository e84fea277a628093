"""The commands that need no node: `init`, `schema`, `completion` and `serve`."""

from __future__ import annotations

import json
import os
import signal
import sys
from argparse import Namespace
from pathlib import Path

from nodestage import wire
from nodestage.cli.arguments import build_parser
from nodestage.cli.starter import write_starter
from nodestage.clusters.local import state_folder
from nodestage.errors import explain
from nodestage.redact import public_url
from nodestage.spec import load_job
from nodestage.spec.schema import job_schema
from nodestage.stores import scheme_of


def init(args: Namespace) -> tuple[wire.Json, str]:
    write_starter(path := Path(args.job), args.kind)
    said = f"Wrote {path}. Change the lines marked EDIT, then check it with `nodestage doctor`."
    return {"status": "completed", "job": str(path.absolute())}, said


def schema(args: Namespace) -> tuple[wire.Json, str]:
    return {"status": "completed", "schema": job_schema()}, json.dumps(job_schema(), indent=1)


def completion(args: Namespace) -> tuple[wire.Json, str]:
    import shtab

    script = shtab.complete(build_parser(paths=shtab.FILE), args.shell)
    return {"status": "completed", "script": script}, script


def serve(args: Namespace) -> tuple[wire.Json, str]:
    from nodestage.cli.local_server import LocalServer, deployments
    from nodestage.demo import write_demo

    for job in args.jobs:  # their blocks can be made only once the server is up
        load_job(job, training=False, only=("name", "cluster"))
    jobs = [public_url(job) if scheme_of(job) else os.path.abspath(job) for job in args.jobs]
    folder = state_folder() / "prefect"
    try:
        state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise explain(error, f"Cannot create {folder} (NODESTAGE_STATE_DIR moves it)") from error
    default = jobs[0] if jobs else str(write_demo(state_folder() / "demo"))
    server = LocalServer(folder, args.port)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with server.started(deployments(jobs, default), lambda line: print(line, file=sys.stderr)):
            print(
                f"ready: {server.url}\n"
                f"  Under Deployments, run `train` for {default}\n"
                f"  For the command line's runs too: export PREFECT_API_URL={server.url}/api\n"
                f"  Logs and the database are in {folder}. Ctrl-C stops it; training goes on.",
                file=sys.stderr,
            )
            server.watch()
    except KeyboardInterrupt:
        pass
    return {"status": "completed", "url": server.url}, ""
