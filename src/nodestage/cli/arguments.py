"""The command line's grammar."""

from __future__ import annotations

import argparse
from typing import Any

import nodestage
from nodestage.cli import bench
from nodestage.cli.init import KINDS


def build_parser(paths: Any = None) -> argparse.ArgumentParser:
    """Make the parser. `paths` is what completes a job file's name in a shell."""
    parser = argparse.ArgumentParser(
        prog="nodestage",
        description="Stage datasets onto every node's local disk, train, checkpoint and clean up.",
        epilog="Try `nodestage demo`, then `nodestage init`.\n"
        "Exit codes: 0 done, 1 failed or cancelled, 2 bad job file or usage.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=nodestage.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_running(commands)
    _add_following(commands)
    _add_checkpoints(commands)
    cache_actions = _add_upkeep(commands)
    _add_setting_up(commands)
    for command in (*commands.choices.values(), *cache_actions.choices.values()):
        for argument in command._actions:
            if argument.metavar == "JOB":
                vars(argument)["complete"] = paths
    return parser


def _add_running(commands: Any) -> None:
    demo = _add(commands, "demo", "run a whole job on embedded images, on this machine", job=False)
    demo.add_argument("--dir", help="keep the job file, the caches and the output in this folder")
    init = _add_plain(commands, "init", "write a commented job file to start from")
    init.add_argument("job", nargs="?", default="job.yaml", metavar="JOB", help="default: job.yaml")
    init.add_argument("--kind", choices=KINDS, default="local", help="default: local")
    run = _add(commands, "run", "stage, train, checkpoint and clean up; run again to resume")
    start = run.add_mutually_exclusive_group()
    for command in (demo, start):
        command.add_argument(
            "--fresh", action="store_true", help="start over, keeping the earlier results aside"
        )
    start.add_argument(
        "--resume-from",
        type=_name,
        metavar="NAME",
        help="go on from this checkpoint, by its name or id",
    )
    run.add_argument(
        "--accept-changes", action="store_true", help="go on under a changed command or dataset"
    )
    _add(commands, "stage", "fill the nodes' caches, without training")
    _add(commands, "data", "show the classes and splits that the trainer finds, using no GPU")
    _add(commands, "plan", "print what would be submitted, and change nothing")
    doctor = _add(commands, "doctor", "check every node, and say what would go wrong")
    doctor.add_argument("--quick", action="store_true", help="leave out the all-reduce")
    bench.add_flags(_add(commands, "bench", "measure whether the disks can feed the accelerators"))


def _add_following(commands: Any) -> None:
    status = _add(commands, "status", "say what a job is doing, or how it ended")
    status.add_argument("--stacks", action="store_true", help="show where each rank is")
    logs = _add(commands, "logs", "print what a job's ranks have printed")
    logs.add_argument("-f", "--follow", action="store_true", help="go on until the ranks end")
    logs.add_argument("--rank", type=int, action="append", help="only this rank; may be repeated")
    logs.add_argument("--tail", type=int, metavar="N", help="only each rank's last N lines")
    logs.add_argument("--attempt", type=int, help="this attempt's whole logs, from `output`")
    _add(commands, "cancel", "ask a running job for a checkpoint, and stop it")


def _add_checkpoints(commands: Any) -> None:
    _add(commands, "checkpoints", "list a job's checkpoints")
    fetch = _add(commands, "fetch", "download a job's folder, without its older checkpoints")
    fetch.add_argument(
        "dest",
        nargs="?",
        type=_name,
        metavar="DEST",
        help="a new or empty folder; default: NAME-checkpoints, after the job",
    )
    fetch.add_argument(
        "--checkpoint", type=_name, metavar="NAME", help="only this one, by its name or id"
    )


def _add_upkeep(commands: Any) -> Any:
    """Add `sweep` and `cache`, and return the subparsers of `cache`."""
    _add(commands, "sweep", "remove what dead runs left, and trim the caches")
    cache = commands.add_parser("cache", help="list, verify or evict cached datasets")
    actions = cache.add_subparsers(dest="action", required=True, metavar="ACTION")
    _add(actions, "ls", "list what the job's nodes have cached")
    _add(actions, "verify", "check every cached byte, and repair what is damaged")
    evict = _add(actions, "evict", "remove the job's cached datasets, unless they are in use")
    evict.add_argument("datasets", nargs="*", metavar="DATASET", help="only these")
    evict.add_argument("--all", action="store_true", help="other jobs' datasets too")
    return actions


def _add_setting_up(commands: Any) -> None:
    summary = "print a Kubernetes local volume and claim per node, for an administrator to apply"
    volumes = _add_plain(commands, "volumes", summary)
    volumes.add_argument("--nodes", required=True, help="such as node1,node2 or gpu[01-04]")
    volumes.add_argument("--path", required=True, help="the folder where each disk is mounted")
    volumes.add_argument("--namespace", required=True, help="where the claims go")
    volumes.add_argument("--size", default="1Ti", help="a label only: it is not enforced")
    volumes.add_argument("--name", default="nodestage-local", help="the storage class")

    serve = _add_plain(commands, "serve", "start a local Prefect server, worker and deployments")
    serve.add_argument("jobs", nargs="*", metavar="JOB", help="to pre-stage and sweep on schedule")
    serve.add_argument("--port", type=_port, default=4200, help="default: 4200")
    _add_plain(commands, "schema", "print the job file's JSON Schema, for editors")
    completion = _add_plain(commands, "completion", "print a shell's completion script")
    completion.add_argument("shell", choices=("bash", "zsh", "fish"))


def _name(text: str) -> str:
    """Refuse what an unset variable leaves, which would otherwise mean the default."""
    if not text:
        raise argparse.ArgumentTypeError("it is empty; give a name, or leave it out")
    return text


def _port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port; give 1 to 65535")
    return int(text)


def _add_plain(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=summary, allow_abbrev=False
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    return parser


def _add(commands: Any, name: str, summary: str, job: bool = True) -> argparse.ArgumentParser:
    parser = _add_plain(commands, name, summary)
    if job:
        parser.add_argument("job", metavar="JOB", help="a job file's path or URL")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY.PATH=VALUE",
        help="override a key of the job file; may be repeated",
    )
    return parser
