"""One rank of the built-in trainer."""

from __future__ import annotations

import os
import signal
import sys

from nodestage.errors import NodestageError
from nodestage.trainer.index import ClassFolders
from nodestage.trainer.recipe import Recipe, Seat


def main(recipe_path: str) -> None:
    # Some schedulers warn of a preemption by signalling every process. The agent then asks for a
    # checkpoint, which a dead rank could not help to write.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    recipe = Recipe.read(recipe_path)
    seat = Seat.from_environment(recipe.dataset)
    try:
        folders = ClassFolders(seat.data)  # before torch, so that bad data fails at once
        splits = None if seat.partitioned else folders.splits()
        from nodestage.trainer.group import Group
        from nodestage.trainer.loop import Trainer

        group = Group(seat)
        shares = group.gather_nodes(folders.census) if seat.partitioned else []
        sizes = tuple(sum(census["train"].values()) for census in shares)
        Trainer(recipe, seat, splits or folders.splits(shares), sizes, group).run()
        group.close()
    except NodestageError as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)  # an orderly exit may wait on ranks that are waiting for this one
