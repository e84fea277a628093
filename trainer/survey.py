"""Answers the steps of `nodestage data`: reads the datasets as a run would, without torch."""

from __future__ import annotations

import json
import os
import sys

from nodestage.errors import NodestageError
from nodestage.protocol.codec import decode, encode
from nodestage.protocol.steps import STEPS, SummarizeData
from nodestage.trainer.data.dataset import Collective, LocalData
from nodestage.trainer.recipe import Recipe


def main(name: str) -> None:
    """Read the step from stdin, and print the reply as the last line."""
    fields = json.load(sys.stdin)
    step = decode(STEPS[name], fields)
    request = decode(Recipe, fields["recipe"]).data_request(len(os.sched_getaffinity(0)))
    try:
        local = LocalData(request, Collective())
        reply: object = local.findings
        if isinstance(step, SummarizeData):
            reply = local.summarize(step.findings, step.first)
    except NodestageError as error:
        print(error, file=sys.stderr)
        sys.exit(os.EX_CONFIG)
    print(f"\n{json.dumps(encode(reply))}")
