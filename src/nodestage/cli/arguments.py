"""The command line's grammar."""

from __future__ import annotations

import argparse
from typing import Any

import nodestage
from nodestage.cli import bench


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nodestage",
        description="Stage datasets onto every node's local disk, train, checkpoint and clean up.",
        epilog="Exit codes: 0 done, 1 failed or cancelled, 2 bad job file or usage.",
    )
    parser.add_argument("--version", action="version", version=nodestage.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    demo = _add(commands, "demo", "run a whole job on embedded images, on this machine", job=False)
    demo.add_argument("--dir", help="keep the job file, the caches and the output in this folder")
    run = _add(commands, "run", "stage, train, checkpoint and clean up; run again to resume")
    for command in (demo, run):
        command.add_argument(
            "--fresh", action="store_true", help="start over, keeping the earlier results aside"
        )
    _add(commands, "stage", "fill the nodes' caches, without training")
    _add(commands, "plan", "print what would be submitted, and change nothing")
    doctor = _add(commands, "doctor", "check every node, and say what would go wrong")
    doctor.add_argument("--quick", action="store_true", help="leave out the all-reduce")
    status = _add(commands, "status", "say what a job is doing, or how it ended")
    status.add_argument("--stacks", action="store_true", help="show where each rank is")
    logs = _add(commands, "logs", "print what a job's ranks have printed")
    logs.add_argument("-f", "--follow", action="store_true", help="go on until the ranks end")
    logs.add_argument("--rank", type=int, action="append", help="only this rank; may be repeated")
    logs.add_argument("--tail", type=int, metavar="N", help="only each rank's last N lines")
    logs.add_argument("--attempt", type=int, help="this attempt's whole logs, from `output`")
    bench.add_flags(_add(commands, "bench", "measure whether the disks can feed the accelerators"))
    _add(commands, "cancel", "ask a running job for a checkpoint, and stop it")
    _add(commands, "sweep", "remove what dead runs left, and trim the caches")

    cache = commands.add_parser("cache", help="list, verify or evict cached datasets")
    actions = cache.add_subparsers(dest="action", required=True, metavar="ACTION")
    _add(actions, "ls", "list what the job's nodes have cached")
    _add(actions, "verify", "check every cached byte against its checksum")
    evict = _add(actions, "evict", "remove the job's cached datasets, unless they are in use")
    evict.add_argument("datasets", nargs="*", metavar="DATASET", help="only these")
    evict.add_argument("--all", action="store_true", help="other jobs' datasets too")

    summary = "print a Kubernetes local volume and claim per node, for an administrator to apply"
    volumes = commands.add_parser("volumes", help=summary, description=summary, allow_abbrev=False)
    volumes.add_argument("--nodes", required=True, help="such as node1,node2 or gpu[01-04]")
    volumes.add_argument("--path", required=True, help="the folder where each disk is mounted")
    volumes.add_argument("--namespace", required=True, help="where the claims go")
    volumes.add_argument("--size", default="1Ti", help="a label only: it is not enforced")
    volumes.add_argument("--name", default="nodestage-local", help="the storage class")
    volumes.add_argument("--json", action="store_true", help="print the result as one JSON object")
    return parser


def _add(commands: Any, name: str, summary: str, job: bool = True) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=summary, allow_abbrev=False
    )
    if job:
        parser.add_argument("job", metavar="JOB", help="a job file's path or URL")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY.PATH=VALUE",
        help="override a key of the job file; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    return parser
