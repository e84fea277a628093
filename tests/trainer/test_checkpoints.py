"""Saving in the background, loading safely, and telling where the time goes."""

import json
import os
import threading
from pathlib import Path

import pytest
import torch

from nodestage import NodestageError
from nodestage.trainer import state
from nodestage.trainer.metrics import RankSpeed
from nodestage.trainer.saver import Saver
from nodestage.trainer.signature import DataSignature
from nodestage.trainer.stopwatch import straggler

FORMATS = Path(__file__).parents[1] / "formats"


def stored_again(checkpoint):
    model = torch.nn.Linear(1, 1)
    parts = model, torch.optim.SGD(model.parameters()), torch.amp.GradScaler(enabled=False)
    return state.files_of(state.read_state(checkpoint), *parts)["trainer.json"]


def test_a_released_state_is_written_again_byte_for_byte():
    checkpoint = FORMATS / "trainer-2/step-00000006"
    assert stored_again(checkpoint) == (checkpoint / "trainer.json").read_text()


def test_the_epochs_of_format_1_gain_no_keys():
    checkpoint = FORMATS / "trainer-1/out/checkpoints/0001-000002/step-00000006"
    stored = json.loads((checkpoint / "trainer.json").read_text())
    assert json.loads(stored_again(checkpoint))["history"] == stored["history"]


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2, "step": "6"}'])
def test_a_damaged_state_is_named(tmp_path, text):
    (tmp_path / "trainer.json").write_text(text)
    with pytest.raises(NodestageError, match=r"trainer\.json is damaged"):
        state.read_state(tmp_path)


def test_a_checkpoint_holds_the_moment_of_saving_and_appears_whole(tmp_path, monkeypatch):
    go_on, save = threading.Event(), torch.save
    monkeypatch.setattr(torch, "save", lambda *args: go_on.wait(60) and save(*args))
    weights, saver = {"w": torch.ones(3), "extra": [1, {"n": torch.tensor(1)}]}, Saver(tmp_path)
    saver.preallocate({"model.pt": weights})
    saver.save(["best-1", "step-1"], {"model.pt": weights, "trainer.json": "{}"})
    weights["w"] += 1
    weights["extra"][0] = 2
    assert not list(tmp_path.glob("[!.]*"))
    go_on.set()
    saver.save(["step-2"], {"model.pt": weights})
    saver.wait()
    saved = [torch.load(tmp_path / n / "model.pt") for n in ("best-1", "step-1", "step-2")]
    assert [(each["w"][0], each["extra"][0]) for each in saved] == [(1, 1), (1, 1), (2, 2)]


def test_a_write_that_fails_in_the_background_fails_the_run(tmp_path):
    saver = Saver(tmp_path / "gone")
    saver.save(["step-1"], {"model.pt": {}})
    with pytest.raises(NodestageError, match="step-1 cannot be written"):
        saver.wait()


def test_layers_keep_their_versions_and_moments_their_parameters_layout(tmp_path):
    from torchvision.models import mnasnet0_5

    def start():
        model = mnasnet0_5(num_classes=2).to(memory_format=torch.channels_last)
        parts = model, torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(enabled=False)
        return state.TrainerState(DataSignature(["a", "b"], 2, 9, []), "adamw"), *parts

    _, model, optimizer, _ = before = start()
    model(torch.rand(2, 3, 8, 8)).sum().backward()
    optimizer.step()
    (saver := Saver(tmp_path)).save(["step"], state.files_of(*before))
    saver.wait()
    weights = torch.load(tmp_path / "step/model.pt", weights_only=True)
    model.load_state_dict(weights)

    torch.save(dict(weights), tmp_path / "step/model.pt")  # as format 1 has them
    _, _, resumed, _ = after = start()
    state.resume(tmp_path / "step", state.read_state(tmp_path / "step"), *after)
    moments = [each.state_dict()["state"] for each in (resumed, optimizer)]
    torch.testing.assert_close(*moments, atol=0, rtol=0, check_stride=True)


def test_loading_a_checkpoint_runs_no_code_from_it(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": Trap()}, tmp_path / "model.pt")
    with pytest.raises(NodestageError, match="could run code"):
        state.load_weights(tmp_path, torch.nn.Linear(1, 1))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("times", "found"),
    [
        ([(0.0, 50)], None),
        ([(0.01, 50), (0.01, 53), (0.02, 50)], None),
        ([(0.0, 50), (0.4, 52), (0.0, 50)], (1, "data", 0.84)),
        ([(0.1, 80), (0.1, 50)], (0, "compute", 0.5)),
    ],
)
def test_the_straggler_is_the_rank_that_needs_the_most_for_itself(times, found):
    slow = straggler(
        [
            RankSpeed(n, "a", 1, 100, 100, 100, wait, compute)
            for n, (wait, compute) in enumerate(times)
        ]
    )
    assert (slow and (slow.rank, slow.cause, slow.slower_by)) == found
