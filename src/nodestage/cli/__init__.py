"""The `nodestage` command. Results go to stdout; progress, logs and errors to stderr."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence

from nodestage.cli.arguments import build_parser
from nodestage.errors import JobError, NodestageError

DONE, FAILED, BAD_JOB = 0, 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    from nodestage.cli import commands  # after parsing, so that --help is instant

    code, text = FAILED, ""
    try:
        result, text = getattr(commands, args.command)(args)
        code = DONE if result["status"] == "completed" else FAILED
    except NodestageError as error:
        result = {"status": "failed", "error": str(error)}
        code = BAD_JOB if isinstance(error, JobError) else FAILED
    except KeyboardInterrupt:
        result = {"status": "cancelled"}
    try:
        if args.json or text:
            text = json.dumps(result) if args.json else text
            print(text.encode(errors="backslashreplace").decode(), flush=True)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if "error" in result:
        print(f"error: {result['error']}", file=sys.stderr)
    return code
