"""`nodestage.shards` on a plain folder: ranks, DataLoader workers and resumes."""

import json
import pickle
import warnings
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


def test_on_other_ranks_a_resume_says_what_is_not_exact(folder):
    done, states = zip(*(after(3, of(folder, rank, 2)) for rank in range(2)), strict=True)

    def resumed(rank, state, warning):
        (shards := of(folder, rank, 3)).load_state_dict(state)
        with pytest.warns(UserWarning, match=warning):
            return names(shards)

    rest = [resumed(rank, states, "are left come in a new order") for rank in range(3)]
    assert sorted(name for part in (*done, *rest) for name in part) == NAMES
    resumed(0, states[0], "some files of this epoch come again")
    (folder / NAMES[0]).unlink()
    resumed(0, states[0], "files are not the same")


class Resuming(Names):
    """Each worker yields its names with its states, and then the warnings."""

    def __iter__(self):
        with warnings.catch_warnings(record=True, action="always") as caught:
            found = [(path.name, self.shards.state_dict()) for path in self.shards]
        return iter([(found, [str(warning.message) for warning in caught])])


def test_workers_resume_by_their_own_states_and_warn_of_their_parent_s(folder):
    def in_workers(state=None):
        shards = of(folder, 0, 1)
        if state:
            shards.load_state_dict(state)
        return list(DataLoader(Resuming(shards), None, num_workers=2, collate_fn=tuple))

    whole = [found for found, _ in in_workers()]
    assert in_workers([found[3][1] for found in whole])[1][1] == []
    rest = [[name for name, _ in found] for found, _ in in_workers([f[3][1] for f in whole])]
    assert rest == [[name for name, _ in found[3:]] for found in whole]
    assert (
        "saved outside the DataLoader's workers"
        in in_workers(of(folder, 0, 1).state_dict())[0][1][0]
    )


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
