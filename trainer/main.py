"""One rank of the built-in trainer."""

from __future__ import annotations

import os
import signal
import sys

from nodestage.errors import NodestageError
from nodestage.trainer.index import index_class_folders
from nodestage.trainer.recipe import Recipe, Seat


def main(recipe_path: str) -> None:
    # Some schedulers warn of a preemption by signalling every process. The agent then asks for a
    # checkpoint, which a dead rank could not help to write.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    recipe = Recipe.read(recipe_path)
    seat = Seat.from_environment(recipe.dataset)
    try:
        splits = index_class_folders(seat.data)  # before torch, so that bad data fails at once
        from nodestage.trainer.group import Group
        from nodestage.trainer.loop import Trainer

        group = Group(seat)
        Trainer(recipe, seat, splits, group).run()
        group.close()
    except NodestageError as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)  # an orderly exit may wait on ranks that are waiting for this one
