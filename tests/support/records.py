"""Records for tests, with values for all that a test does not care about."""

from nodestage.output.records import Claim
from nodestage.protocol.checkpoints import Candidate
from nodestage.protocol.job import Device, Launcher, Training


def candidate(still_s, files=1, written_ns=1):
    return Candidate("signature", files, written_ns, still_s)


def claim_record(first_attempt=1, started_at=0.0):
    return Claim("there", "run", "h", first_attempt, None, started_at)


def training(**fields):
    """A script's, whose checkpoints settle in 2 s, with 10 s for each stage of a stop."""
    return Training(["run"], None, Launcher.TORCHRUN, Device.CPU, False, None, 2, 10, **fields)
