"""Getting `train.requirements` into `output`, from where the nodes stage them."""

from __future__ import annotations

import base64

from nodestage.control import packages
from nodestage.errors import NodestageError
from nodestage.protocol import steps
from nodestage.protocol.packages import FOLDER, NodePython
from nodestage.tasks.gang import Gang
from nodestage.tasks.log import say
from nodestage.tasks.policy import io_task

_PIECE_BYTES = 4 << 20


@io_task("install packages")
def install_packages(gang: Gang) -> str:
    """Return the archive's path in `output`. A job that has one for these nodes keeps it."""
    allocation, train = gang.allocation, gang.plan.job.train
    assert train
    found = allocation.ask_all(lambda index: steps.DescribePython(with_extras=index == 0))
    python = packages.common_python(dict(zip(allocation.nodes, found, strict=True)))
    stored = gang.nodes[0].ask(steps.FindPackages(packages.key_of(train.requirements, python)))
    path = stored or _store(gang, train.requirements, python)
    allocation.ask_all(lambda _: steps.CheckPackages(path))
    return path


def _store(gang: Gang, requirements: list[str], python: NodePython) -> str:
    try:
        archive, added = packages.archive_for(requirements, python, gang.allocation.timing.stall_s)
    except NodestageError as error:
        raise type(error)(gang.run.scrub(str(error))) from None
    if added:
        say(f"installed for the nodes: {added}")
    path, size_bytes = f"{FOLDER}/{archive.name}", archive.stat().st_size
    with archive.open("rb") as file:
        for offset in range(0, size_bytes, _PIECE_BYTES):
            piece = base64.b64encode(file.read(_PIECE_BYTES)).decode()
            gang.nodes[0].ask(steps.StorePackages(path, size_bytes, offset, piece))
    return path
