"""Reading the report's figures from `output`."""

import json
import threading
from types import SimpleNamespace

import pytest

from nodestage.errors import TransientError
from nodestage.node import reporting
from nodestage.protocol.codec import decode
from nodestage.protocol.endings import AttemptStatus
from nodestage.protocol.history import OutputHistory
from nodestage.protocol.timing import Timing

# What the first release's agents answer. Its metrics have more keys than the report uses.
GATHERED = """{
 "metrics": [{"epoch": 1, "step": 6, "loss": null, "lr": 0.1, "data_wait": 0.25, "ranks": [
   {"rank": 0, "node": "a", "images_per_s": 9.5, "step_ms": 2, "step_ms_p50": 2.0,
    "step_ms_p95": 3.5, "data_wait": 0.25, "compute_ms": 1.5}],
   "straggler": {"rank": 0, "node": "a", "cause": "data", "slower_by": 0.2}}],
 "checkpoints": [{"name": "c", "attempt": 2, "bytes": 1, "url": "/out/c"}],
 "more_checkpoints": 0,
 "attempts": [{"attempt": 1, "status": "not recorded", "error": ""},
              {"attempt": 2, "status": "failed", "error": "why"}],
 "versions": {"python": "3.10.0"}, "report": null}"""


def test_the_first_release_s_reply_is_understood():
    history = decode(OutputHistory, json.loads(GATHERED))
    (epoch,) = history.metrics
    assert (epoch.loss, epoch.ranks[0].step_ms_p95, epoch.straggler.cause) == (None, 3.5, "data")
    assert [each.status for each in history.attempts] == ["not recorded", AttemptStatus.FAILED]


def test_an_output_that_does_not_answer_is_not_waited_for():
    output = SimpleNamespace(attempts=lambda: threading.Event().wait(1))
    with pytest.raises(TransientError, match="`output` has not answered"):
        reporting.write_report(output, 1, "", Timing().scaled(0.005))
