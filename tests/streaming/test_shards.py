"""`nodestage.shards` on a plain folder: ranks, DataLoader workers and resumes."""

import json
import pickle
from pathlib import Path

import pytest
from torch.utils.data import DataLoader, IterableDataset

import nodestage
from nodestage import NodestageError
from support import ROOT, write_tree

NAMES = [f"part-{number:02d}.bin" for number in range(20)]


@pytest.fixture
def folder(tmp_path):
    files = {name: bytes(number + 1) for number, name in enumerate(NAMES)}
    return write_tree(tmp_path / "set", files | {"README.md": "about"})


def of(folder, rank, world, epoch=0, **keys):
    return nodestage.shards(folder, epoch, pattern="*.bin", rank=rank, world_size=world, **keys)


def names(paths):
    return [path.name for path in paths]


def after(count, shards):
    """The names of so many finished files, and the state while the next is in hand."""
    paths = iter(shards)
    taken = [next(paths) for _ in range(count + 1)]
    return names(taken[:-1]), json.loads(json.dumps(shards.state_dict()))


class Names(IterableDataset):
    def __init__(self, shards):
        self.shards = shards

    def __iter__(self):
        return iter(names(self.shards))


def test_over_ranks_and_their_workers_each_file_comes_once(folder):
    sent = [pickle.loads(pickle.dumps(of(folder, rank, 2))) for rank in range(2)]
    loaders = [DataLoader(Names(shards), batch_size=None, num_workers=2) for shards in sent]
    assert sorted(name for loader in loaders for name in loader) == NAMES


def test_the_order_follows_from_the_seed_and_the_epoch(folder):
    orders = [names(of(folder, 0, 1, epoch, seed=seed)) for epoch, seed in ((0, 0), (1, 0), (0, 1))]
    assert len({*map(tuple, orders)}) == 3 and orders[0] == names(of(folder, 0, 1))
    assert names(of(folder, 0, 1, 5, shuffle=False)) == NAMES


@pytest.mark.filterwarnings("error")
def test_a_resume_goes_on_with_the_file_that_was_in_hand(folder):
    whole, (done, state) = names(of(folder, 1, 2)), after(3, of(folder, 1, 2))
    (resumed := of(folder, 1, 2)).load_state_dict(state)
    assert len(resumed) == len(whole) - 3 and done + names(resumed) == whole
    assert names(resumed) == whole


def test_on_other_ranks_a_resume_says_what_is_not_exact(folder):
    done, states = zip(*(after(3, of(folder, rank, 2)) for rank in range(2)), strict=True)
    resumed = [of(folder, rank, 3) for rank in range(3)]
    for shards in resumed:
        with pytest.warns(UserWarning, match="the files that are left come in a new order"):
            shards.load_state_dict(states)
    assert sorted(name for part in (*done, *map(names, resumed)) for name in part) == NAMES
    with pytest.warns(UserWarning, match="some files of this epoch come again"):
        resumed[0].load_state_dict(states[0])
    (folder / NAMES[0]).unlink()
    with pytest.warns(UserWarning, match="starts from its top"):
        of(folder, 0, 2).load_state_dict(states[0])


@pytest.mark.filterwarnings("error")
def test_a_stored_state_of_format_1_leaves_the_same_files_in_the_same_order(folder):
    stored = json.loads(Path(ROOT, "tests/formats/shards-1.json").read_text())
    (shards := of(folder, 1, 2, epoch=3)).load_state_dict(stored["state"])
    assert names(shards) == stored["left"]
    with pytest.raises(NodestageError, match="Upgrade nodestage"):
        shards.load_state_dict(stored["state"] | {"version": 2})


def test_mistakes_are_named(folder):
    with pytest.raises(NodestageError, match="neither a folder nor one of the job's datasets"):
        nodestage.shards("corpus")
    with pytest.raises(NodestageError, match=r"No file in .* matches \*.parquet"):
        nodestage.shards(folder, pattern="*.parquet")
    with pytest.raises(ValueError, match="is of epoch 0, and these shards of 1"):
        of(folder, 0, 1, 1).load_state_dict(of(folder, 0, 1).state_dict())
