"""Records for tests, with values for all that a test does not care about."""

import zlib
from dataclasses import replace

from nodestage.output.catalog import upgraded
from nodestage.output.folder import checkpoint_path
from nodestage.output.records import Claim
from nodestage.protocol.checkpoints import Commit, CommitFile
from nodestage.protocol.job import Device, Launcher, Training


def commit_of(number, *paths):
    """A commit as the first release made it, of files that are one byte long."""
    files = [CommitFile(path, 1, 0) for path in paths]
    return upgraded(Commit(f"0001-{number:06d}", paths[0].split("/")[0], files, ["a"], number, {}))


def store_commit(output, number, tree, attempt=1, **fields):
    """Put a checkpoint with these files in `output`, and return its record."""
    commit = replace(commit_of(number, *tree), id=f"{attempt:04d}-{number:06d}")
    for path, text in tree.items():
        output.store.put(checkpoint_path(commit.id, path), text.encode())
    files = [CommitFile(path, len(text), zlib.crc32(text.encode())) for path, text in tree.items()]
    commit = replace(commit, **{"files": files, **fields})
    output.commit(commit)
    return commit


def claim_record(first_attempt=1, started_at=0.0):
    return Claim("there", "run", "h", first_attempt, None, started_at)


def training(**fields):
    """A script's, whose checkpoints settle in 2 s, with 10 s for each stage of a stop."""
    return Training(["run"], None, Launcher.TORCHRUN, Device.CPU, False, None, 2, 10, **fields)
