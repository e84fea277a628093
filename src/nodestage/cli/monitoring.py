"""Finding a job that some other process started, and the commands `logs` and `cancel`."""

from __future__ import annotations

import codecs
import collections
import contextlib
import functools
import itertools
import os
import sys
from argparse import Namespace
from collections.abc import Generator, Iterable, Iterator

from nodestage.cli.text import Outcome, tell
from nodestage.clusters import open_cluster
from nodestage.control import release
from nodestage.control.monitor import JobMonitor, LogLine, find_live
from nodestage.control.plan import training_name
from nodestage.control.records import open_output
from nodestage.errors import JobError, NodestageError
from nodestage.spec import Job, load_job
from nodestage.system.terminal import inert

_LONGEST_LINE = 4 << 20  # a longer one is shown as several


def locate_job(args: Namespace, *more_keys: str) -> Job:
    """Read only the keys that find the job, so that an unset secret cannot prevent a cancel."""
    keys = ("name", "cluster", "output", *more_keys)
    job = load_job(args.job, args.set, training=False, overrides_folder=os.getcwd(), only=keys)
    if not job.output:
        raise JobError(f"{args.job}: output: this is what names a running job. Add it.")
    return job


@contextlib.contextmanager
def live_job(job: Job) -> Generator[JobMonitor | None]:
    with contextlib.closing(open_cluster(job)) as cluster:
        yield find_live(cluster, training_name(str(job.output)), job.cluster.timing)


def cancel(args: Namespace) -> Outcome:
    job = locate_job(args)
    was_running = release.cancel(
        open_cluster(job), training_name(str(job.output)), job.cluster.timing
    )
    said = "The job has stopped." if was_running else "The job is not running."
    return {"status": "completed", "was_running": was_running}, said


def logs(args: Namespace) -> Outcome:
    """Show the ranks' lines: a live job's from its agents, and any other's from `output`."""
    if args.follow and (args.json or args.attempt):
        raise JobError("--follow goes with neither --json nor --attempt. Leave one out.")
    if (args.tail or 0) < 0:
        raise JobError("--tail takes a count of lines. Give 0 or more.")
    with contextlib.nullcontext() if args.attempt else live_job(locate_job(args)) as live:
        choose = functools.partial(_chosen, args=args)
        lines = iter(choose(live.new_lines(choose))) if live else _stored_lines(args)
        if live and args.follow:
            with contextlib.suppress(BrokenPipeError, KeyboardInterrupt):
                for line in itertools.chain(lines, live.follow()):
                    if not args.rank or line.rank in args.rank:
                        print(_labelled(line), flush=True)
            return {"status": "completed"}, ""
    if (first := next(lines, None)) is not None:
        lines = itertools.chain([first], lines)
    elif args.tail != 0:
        tell("There are no such lines. `nodestage status JOB` says where the job is.")
    if args.json:
        return {"status": "completed", "lines": map(vars, lines)}, ""
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.writelines(f"{_labelled(line)}\n" for line in lines)
    return {"status": "completed"}, ""


def _stored_lines(args: Namespace) -> Iterator[LogLine]:
    output = open_output(locate_job(args, "output_options"))
    attempts = output.attempts()
    if args.attempt and args.attempt not in attempts:
        known = f"The last is {attempts[-1]}." if attempts else "It has not run."
        raise NodestageError(f"The job has no attempt {args.attempt}. {known}")
    attempt = args.attempt or max(attempts, default=0)
    for rank, log in sorted(output.rank_logs(attempt).items()):
        if not args.rank or rank in args.rank:
            start = 0 if args.tail is None else log.start_of_last_lines(args.tail)
            yield from (LogLine(None, rank, text) for text in _lines_in(log.chunks(start)))


def _lines_in(chunks: Iterable[bytes]) -> Iterator[str]:
    decoder, rest = codecs.getincrementaldecoder("utf-8")("replace"), ""
    for chunk in chunks:
        *lines, rest = (rest + decoder.decode(chunk)).split("\n")
        yield from lines
        if len(rest) > _LONGEST_LINE:
            yield rest[:_LONGEST_LINE]
            rest = rest[_LONGEST_LINE:]
    if rest:
        yield rest


def _chosen(lines: Iterable[LogLine], args: Namespace) -> list[LogLine]:
    by_rank: dict[int, collections.deque[LogLine]] = {}
    for line in lines:
        if not args.rank or line.rank in args.rank:
            by_rank.setdefault(line.rank, collections.deque(maxlen=args.tail)).append(line)
    return [line for rank in sorted(by_rank) for line in by_rank[rank]]


def _labelled(line: LogLine) -> str:
    node = f"{line.node} " if line.node else ""
    return f"[{node}rank {line.rank}] {inert(line.text)}"
