"""The formats that came after 0.1.0, each as nodestage wrote it. Never edit a sample."""

import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from nodestage.node.checkpoints import undelivered
from nodestage.output.folder import Output
from nodestage.protocol.job import Location
from nodestage.system.redaction import Scrubber
from nodestage.trainer import ImageLoader, state
from nodestage.trainer.optimizer import build_optimizer
from support import read_tree
from support.data import write_pictures

HERE = Path(__file__).parent


def test_a_trainer_s_checkpoint_of_format_2_is_resumed_from():
    """Step 6 of the job of `test_trainer_checkpoint.py`."""
    checkpoint = HERE / "trainer-2/step-00000006"
    saved = state.read_state(checkpoint)
    now = state.TrainerState(saved.signature, "sgd", saved.ranks, saved.val_samples_digest)
    model = runpy.run_path(str(HERE / "trainer-1/code/nets.py"))["tiny"](3)
    recipe = SimpleNamespace(optimizer="sgd", lr=0.02, momentum=0.9, weight_decay=0.0)
    optimizer = build_optimizer(model, recipe)
    scaler = torch.amp.GradScaler(enabled=False)
    assert state.resume(checkpoint, saved, now, model, optimizer, scaler) == []
    assert (now.step, now.epoch_samples, now.best.epoch) == (6, 16, 1)
    assert model[1].num_batches_tracked == 6 and len(optimizer.state) == 6


@pytest.mark.filterwarnings("error:The resume is not exact")
def test_a_loader_goes_on_from_its_stored_state(tmp_path):
    stored = json.loads((HERE / "loader-1.json").read_text())
    write_pictures(tmp_path, train=23, val=5)
    loader = ImageLoader(tmp_path, batch_size=5, image_size=8, device="cpu")
    loader.load_state_dict(stored["state"])
    assert [labels.tolist() for _, labels, _ in loader] == stored["labels_that_followed"]


def test_a_checkpoint_that_was_left_on_a_node_is_delivered(tmp_path):
    left = shutil.copytree(HERE / "undelivered-1", tmp_path / "left")
    output = Output(Location(str(tmp_path / "out")))
    (url,) = undelivered.deliver(left, output, Scrubber([])).delivered
    assert read_tree(url) == {"weights": b"left on the node\n"}
    assert (tmp_path / "out/checkpoints/0001-000001.json").exists() and not read_tree(left)
