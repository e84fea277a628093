"""Runs one rank of the built-in trainer."""

from __future__ import annotations

import gc
import os
import signal
import sys

from nodestage.errors import NodestageError, TransientError
from nodestage.trainer.data.dataset import open_data
from nodestage.trainer.recipe import RankEnv, Recipe, threads_for_rank
from nodestage.trainer.status import StatusWriter

NO_RESTART = 78  # tells the agent that another attempt would fail alike


def main(recipe_path: str) -> None:
    # Some schedulers warn of a preemption by signalling every process. The agent then asks for a
    # checkpoint, which a dead rank could not help to write.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    recipe, env = Recipe.read(recipe_path), RankEnv.from_environment()
    try:
        _train(recipe, env)
    except NodestageError as error:
        print(error, file=sys.stderr, flush=True)
        # An orderly exit may wait on ranks that are waiting for this one.
        os._exit(1 if isinstance(error, TransientError) else NO_RESTART)


def _train(recipe: Recipe, env: RankEnv) -> None:
    position = env.position
    status = StatusWriter(recipe.reports, recipe.logs, position.rank, recipe.timing)
    status.advanced("starting")
    # Only now, because importing torch takes seconds.
    from nodestage.trainer.collective import GlooCollective
    from nodestage.trainer.group import RankGroup
    from nodestage.trainer.loop import Trainer

    gc.freeze()  # or each full garbage collection, and the exit, would search all of torch

    def exit_if_asked_to_stop() -> None:
        if group.sum(env.save_flag.exists())[0]:
            status.say("stopped on request before training began")
            os._exit(0)

    group = RankGroup(position, env.cuda, recipe.timing)
    collective = GlooCollective(position, group.gloo, status.advanced, exit_if_asked_to_stop)
    threads = threads_for_rank(position) * position.local_world
    data = open_data(recipe.data_request(threads, resuming=env.resume is not None), collective)
    for files in data.summary.left_out:
        status.say(f"not used: {files}")
    Trainer(recipe, env, data, group, collective, status).run()
    group.close()
