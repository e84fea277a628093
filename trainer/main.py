"""One rank of the built-in trainer."""

from __future__ import annotations

import os
import signal
import sys

from nodestage.errors import NodestageError, TransientError
from nodestage.trainer.data.dataset import open_data
from nodestage.trainer.recipe import RankEnv, Recipe, thread_share
from nodestage.trainer.reports import Reports

NO_RESTART = 78  # tells the agent that another attempt would fail alike


def main(recipe_path: str) -> None:
    # Some schedulers warn of a preemption by signalling every process. The agent then asks for a
    # checkpoint, which a dead rank could not help to write.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    recipe, seat = Recipe.read(recipe_path), RankEnv.from_environment()
    try:
        _train(recipe, seat)
    except NodestageError as error:
        print(error, file=sys.stderr, flush=True)
        # An orderly exit may wait on ranks that are waiting for this one.
        os._exit(1 if isinstance(error, TransientError) else NO_RESTART)


def _train(recipe: Recipe, seat: RankEnv) -> None:
    position = seat.position
    reports = Reports(recipe.reports, recipe.logs, position.rank)
    reports.advanced("starting")
    from nodestage.trainer.collective import GlooCollective
    from nodestage.trainer.group import Group
    from nodestage.trainer.loop import Trainer

    def leave_if_asked() -> None:
        if group.sum(seat.save_flag.exists())[0]:
            reports.say("stopped on request before training began")
            os._exit(0)

    group = Group(position, seat.cuda)
    company = GlooCollective(position, group.side, reports.advanced, leave_if_asked)
    data = open_data(recipe.wanted(thread_share(position) * position.local_world), company)
    Trainer(recipe, seat, data, group, company, reports).run()
    group.close()
