"""The public loader, in a user's own loop."""

import itertools
import json
import os

import pytest
import torch

from nodestage import NodestageError
from nodestage.trainer import ImageLoader
from nodestage.trainer.recipe import Position, threads_for_rank
from support import write_tree
from support.data import picture, write_pictures


@pytest.fixture
def loaders(tmp_path, monkeypatch):
    write_pictures(tmp_path, train=23, val=5)

    def loaders(world, state=None, **keys):
        made = []
        for rank in range(world):
            monkeypatch.setenv("RANK", str(rank))
            monkeypatch.setenv("WORLD_SIZE", str(world))
            keys = {"batch_size": 5, "image_size": 8, "device": "cpu", **keys}
            made.append(ImageLoader(tmp_path, **keys))
            if state:
                made[-1].load_state_dict(json.loads(json.dumps(state)))
        return made

    return loaders


def steps(loaders, count):
    """Each step's images and labels that count, over all ranks."""
    endless = (itertools.chain.from_iterable(itertools.repeat(loader)) for loader in loaders)
    found = []
    for batches in itertools.islice(zip(*endless, strict=True), count):
        images, labels, weights = map(torch.cat, zip(*batches, strict=True))
        assert weights.sum() == pytest.approx(len(loaders))
        found.append((images[weights > 0], labels[weights > 0]))
    return found


def test_resumed_on_other_ranks_it_yields_the_same_pixels_in_the_same_steps(loaders):
    unbroken = steps(loaders(1), 12)
    before = loaders(4)
    first = steps(before, 7)
    after = loaders(3, before[3].state_dict())
    assert (after[0].step, after[0].epoch, len(after[0])) == (7, 1, 5)
    torch.testing.assert_close(first + steps(after, 5), unbroken, atol=0, rtol=0)
    assert len(list(after[0])) == 3  # the rest of the epoch


def test_validation_gives_each_image_once_even_after_a_pass_that_was_left(loaders):
    ranks = loaders(2, batch_size=2)
    for _ in range(2):
        labels = [int(n) for loader in ranks for _, batch in loader.validation() for n in batch]
        assert [ranks[0].classes[n] for n in labels] == ["blue", "green", "green", "red", "red"]
        next(ranks[0].validation())


def test_a_resume_that_cannot_be_exact_says_so_or_refuses(loaders, tmp_path):
    state = {**loaders(1)[0].state_dict(), "step": 7}
    with pytest.warns(UserWarning, match="seed was 0"):
        assert loaders(1, state, seed=1)[0].step == 7
    with pytest.warns(UserWarning, match="batch_size was 5, so epoch 2 starts from its top"):
        assert loaders(1, state, batch_size=12)[0].step == 2
    with pytest.warns(UserWarning, match="shared out anew"):
        loaders(1, {**state, "shares": [12, 11]})
    write_tree(tmp_path, {"train/red/more.png": picture("red")})
    with pytest.warns(UserWarning, match="training samples are not the same"):
        assert loaders(1, state)[0].step == 5
    write_tree(tmp_path, {"train/pink/1.png": picture("pink")})
    with pytest.raises(NodestageError, match="differ in pink"):
        loaders(1, state)
    with pytest.raises(ValueError, match="bad_images must be one of fail, skip"):
        loaders(1, bad_images="ignore")


def test_torchrun_s_one_thread_does_not_starve_it(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert threads_for_rank(Position(local_world=8)) == 8


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_gpu_that_is_not_there_is_explained(loaders):
    with pytest.raises(ValueError, match="torch sees no GPU"):
        loaders(1, device="cuda")


@pytest.mark.usefixtures("api")
def test_a_script_gets_it_from_the_bundle_and_it_knows_of_shares(project):
    project.dataset(write_pictures(project.folder / "pictures", 23, 1), placement="partition")
    project.script(
        """
        import torch.distributed as dist, nodestage.trainer
        dist.init_process_group("gloo")
        loader = nodestage.trainer.ImageLoader(sys.argv[1], batch_size=6, image_size=8)
        counts = [int((batch.weights > 0).sum()) for batch in loader]
        held = sum(len(labels) for _, labels in loader.validation())
        (notes / node).write_text(json.dumps([counts, held, nodestage.trainer.__file__]))
        dist.destroy_process_group()
        """,
        "{data}",
    ).train(nodes="a:1,b:1")
    counts, held, files = zip(
        *(json.loads(n.read_text()) for n in project.notes.iterdir()), strict=True
    )
    assert ([len(each) for each in counts], sum(map(sum, counts)), sum(held)) == ([4, 4], 23, 1)
    assert all(file.startswith(str(project.state)) for file in files)
