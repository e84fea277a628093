"""The `nodestage` command. Results go to stdout; progress, logs and errors to stderr."""

from __future__ import annotations

import contextlib
import gc
import io
import json
import os
import sys
from collections.abc import Iterator, Sequence

from nodestage.cli.arguments import build_parser
from nodestage.cli.exiting import exit_now_if_the_server_is_lost
from nodestage.errors import JobError, NodestageError
from nodestage.system.terminal import inert

DONE, FAILED, BAD_JOB = 0, 1, 2
_ASCII = ("ascii", "us-ascii", "ansi_x3.4-1968")


def _read_block(kind: str, name: str) -> dict[str, object]:
    from nodestage.cli.prefect_run import read_block  # only for a job that names one

    return read_block(kind, name)


def _open_json_with(key: str, items: Iterator[object]) -> None:
    """Print the result's start, with a list that is left open. An error may yet follow it."""
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.write(f'{{"{key}": [')
        sys.stdout.writelines(", " * (n > 0) + json.dumps(item) for n, item in enumerate(items))


def _let_stdout_print_anything() -> None:
    """Under an ASCII locale it writes UTF-8, as escapes would spoil a plan for sbatch."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = "utf-8" if sys.stdout.encoding.lower() in _ASCII else sys.stdout.encoding
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    if not (sys.argv[1:] if argv is None else argv):
        parser.print_help(sys.stderr)
        return BAD_JOB
    _let_stdout_print_anything()
    args = parser.parse_args(argv)
    # Importing Prefect makes a million objects that live to the end. Searching them for garbage,
    # on the way and again at exit, would add a third to the time.
    gc.set_threshold(50_000)
    from nodestage.cli import commands  # after parsing, so that --help is instant
    from nodestage.spec.blocks import reading_blocks

    code, text, opening = FAILED, "", "{"
    try:
        with reading_blocks(_read_block):
            result, text = getattr(commands, args.command)(args)
            if isinstance(result.get("lines"), Iterator):  # too many to hold
                opening = "], "
                _open_json_with("lines", result.pop("lines"))
        code = DONE if result["status"] == "completed" else FAILED
    except NodestageError as error:
        result = {"status": "failed", "error": str(error)}
        code = BAD_JOB if isinstance(error, JobError) else FAILED
    except OSError as error:  # such as a working directory that is gone, or a full home
        result = {"status": "failed", "error": f"{args.command} cannot go on: {error}"}
    except UnicodeEncodeError as error:
        if error.encoding == "utf-8":
            raise
        character = f"U+{ord(error.object[error.start]):04X}"  # its text may hold a secret
        problem = f"A name has the character {character}, which this locale cannot write"
        result = {"status": "failed", "error": f"{problem}. Set PYTHONUTF8=1, or LC_ALL=C.UTF-8."}
    except KeyboardInterrupt:
        result = {"status": "cancelled"}
    try:
        sys.stdout.flush()
        if args.json or text:
            text = opening + json.dumps(result)[1:] if args.json else inert(text)
            print(text.encode(errors="backslashreplace").decode(), flush=True)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if "error" in result:
        print(inert(f"error: {result['error']}"), file=sys.stderr)
    exit_now_if_the_server_is_lost(code)
    gc.freeze()
    return code
