"""What a rank does among the others, over real gloo groups in this process."""

import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

from nodestage.errors import NodestageError, TransientError
from nodestage.protocol.timing import Timing
from nodestage.spec import recipe as keys
from nodestage.trainer import loop
from nodestage.trainer.collective import GlooCollective
from nodestage.trainer.group import RankGroup
from nodestage.trainer.learner import Learner
from nodestage.trainer.order import Batch
from nodestage.trainer.recipe import Position, RankEnv, Recipe
from nodestage.trainer.status import StatusWriter
from nodestage.trainer.stop_vote import StopVote
from support.data import write_pictures
from support.layouts import Listener, opened


@pytest.fixture
def group(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}
    for name, value in {**env, "RANK": 0, "WORLD_SIZE": 1, "GLOO_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, str(value))
    yield (group := RankGroup(Position(), False, Timing()))
    group.close()


def test_a_step_s_seed_holds_for_every_generator_that_a_model_may_draw_from(group):
    def draws(seed):
        group.seed(seed)
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert draws(2**63 - 1) == draws(2**63 - 1) and not {*draws(1)} & {*draws(2)}


def test_a_full_gpu_is_explained(group):
    def fill(*_):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. If reserved but unallocated...")

    (model := torch.nn.Linear(1, 2)).register_forward_hook(fill)
    learner = Learner(model, torch.optim.SGD(model.parameters()), group)
    taken = torch.ones(1, 1), torch.tensor([0]), Batch(0, np.arange(1), 1, 1)
    with pytest.raises(TransientError, match=r"out of memory\.\nRaise `train.accumulate`"):
        learner.step(lambda: taken, 0.1)


@pytest.mark.parametrize("epochs", [1, 2])
def test_a_stop_saves_the_epoch_and_leaves_its_validation_to_the_resume(group, tmp_path, epochs):
    timing = Timing(last_validation_s=0)
    data = opened(write_pictures(tmp_path / "data", train=8, val=9))
    given = keys.RecipeKeys(
        model="nodestage.trainer.small:small_cnn", image_size=8, batch_size=4, epochs=epochs
    )
    recipe = Recipe(
        **keys.resolve_recipe(given, ["data"]), datasets=["data"], pruned=True, timing=timing
    )

    def run(name, resume=None, stop=False):
        (folder := tmp_path / name).mkdir()
        env = RankEnv(Position(), "a", False, folder, resume, folder / "flag")
        trainer = loop.Trainer(
            recipe, env, data, group, Listener(), StatusWriter(folder, "", 0, timing)
        )
        trainer._model.register_forward_hook(
            lambda model, *_: env.save_flag.touch() if stop and not model.training else None
        )
        trainer.run()
        lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return [(line["step"], line["loss"], line["val_loss"]) for line in lines]

    unbroken = run("unbroken")
    assert run("stopped", stop=True) == [(*unbroken[0][:2], None)]
    assert run("resumed", tmp_path / "stopped/step-00000002") == unbroken
    assert (tmp_path / "resumed/best-00000002").is_dir()


def on_ranks(world, run):
    """Call `run(rank, gloo_group)` in a thread for each rank, and return the futures."""
    store = dist.HashStore()

    def join_and_run(rank):
        ranks = dist.ProcessGroup(store, rank, world)
        gloo = dist.ProcessGroupGloo(store, rank, world)
        ranks._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
        return run(rank, ranks), ranks  # which stay connected until all have ended

    with ThreadPoolExecutor(world) as pool:
        return [pool.submit(join_and_run, rank) for rank in range(world)]


@pytest.mark.parametrize("kind", [TransientError, NodestageError, RuntimeError])
def test_one_rank_s_failure_is_of_the_same_kind_on_all(group, kind):
    def run(rank, ranks):
        def task():
            if rank == 1:
                raise kind("no weights")

        GlooCollective(Position(rank, 2), ranks).work(task)

    errors = [future.exception() for future in on_ranks(2, run)]
    assert [type(error) for error in errors] == [kind] * 2
    assert str(errors[0]).startswith("On rank 1: ") and "no weights" in str(errors[0])


def vote_until_stopped(world, step_s, asked_from):
    """The step at which all ranks stop, and their votes, if the last rank alone is asked to."""

    def run(rank, ranks):
        step, votes = 0, []

        def asked():
            votes.append(step)
            return rank == world - 1 and step >= asked_from

        own_step_s = step_s * (0.5 + rank / (world - 1))  # the ranks' clocks disagree
        vote = StopVote(ranks, asked, lambda: step * own_step_s)
        while True:
            vote.before_step()
            step += 1
            if vote.after_step():
                return step, len(votes)

    (agreed,) = {future.result()[0] for future in on_ranks(world, run)}
    return agreed


@pytest.mark.parametrize("world", [2, 4, 16])
def test_a_rank_s_vote_messages_do_not_grow_with_the_ranks(group, world):
    stopped_at, votes = vote_until_stopped(world, 0.001, asked_from=2000)
    assert 2000 < stopped_at <= 2000 + 2 * (5 * world + 1)
    assert votes * 2 * (world - 1) / stopped_at < 0.5  # a ring's messages, for each step


def test_slow_steps_are_stopped_at_the_next_one(group):
    assert vote_until_stopped(4, 2.0, asked_from=7) == (8, 8)
