"""Each framework's example is killed and cancelled, and ends with the unbroken run's weights.

The two nodes have a folder each. FRAMEWORKS_SEED chooses other moments and victims.
"""

import json
import shutil
from pathlib import Path

import pytest

from frameworks.recipes import SAVE_EVERY, STEPS, Recipe, last_save_before
from support import ROOT

pytestmark = [pytest.mark.frameworks, pytest.mark.usefixtures("api"), pytest.mark.timeout(1500)]

AFTER_THE_KILL = (SAVE_EVERY, 2 * SAVE_EVERY)


def load(path):
    import safetensors.torch
    import torch

    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    return torch.load(path, weights_only=False)


def assert_same(weights, expected):
    import torch

    assert expected
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def logged_steps(folder, tag):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    files = folder.rglob("events.out.tfevents.*")
    events = (event for file in files for event in LegacyEventFileLoader(str(file)).Load())
    return {event.step for event in events for value in event.summary.value if value.tag == tag}


def kill_and_cancel(recipe):
    """For a script that has no use for SIGTERM, and so goes on from its last regular save."""
    recipe.project.set(train={"stop_grace": 1})
    cancel_at = recipe.random.randrange(31, STEPS)
    result = recipe.train_with_faults(cancel_at)
    killed, cancelled = recipe.resumed_from()
    assert killed in AFTER_THE_KILL and cancelled == last_save_before(cancel_at)
    return Path(result["checkpoint"])


def test_hugging_face_saves_on_sigterm_and_ends_with_its_best_model(project):
    from transformers import AutoModelForCausalLM

    recipe = Recipe(project, "huggingface")
    unbroken = recipe.train_unbroken()
    preempt_at, cancel_at = recipe.random.randrange(31, 40), recipe.random.randrange(41, 50)
    final = Path(recipe.train_with_faults(cancel_at, preempt_at)["checkpoint"])
    killed, *stopped = recipe.resumed_from()
    assert killed in AFTER_THE_KILL and stopped == [preempt_at, cancel_at]

    (last,) = project.output.glob(f"checkpoints/*/checkpoint-{STEPS}")
    assert_same(load(last / "model.safetensors"), load(unbroken / last.name / "model.safetensors"))

    # The best is from before the preemption, so it had to come back with each later checkpoint.
    best = json.loads((unbroken / "trainer_state.json").read_text())["best_global_step"]
    assert best < preempt_at
    saved = AutoModelForCausalLM.from_pretrained(recipe.files, local_files_only=True)
    expected = AutoModelForCausalLM.from_pretrained(unbroken / f"checkpoint-{best}")
    assert_same(saved.state_dict(), expected.state_dict())
    # The result names what was saved last, which is the work of save_model().
    assert_same(load(final), load(unbroken / "model.safetensors"))

    assert json.loads((recipe.files / "train_results.json").read_text())["train_loss"] > 0
    assert logged_steps(recipe.files, "eval/loss") >= set(range(SAVE_EVERY, STEPS + 1, SAVE_EVERY))


def test_lightning_saves_after_sigterm_and_keeps_the_logs_of_every_attempt(project):
    recipe = Recipe(project, "lightning")
    (unbroken,) = recipe.train_unbroken().glob("lightning_logs/*/checkpoints/*.ckpt")
    # Within an epoch's last step, SIGTERM lets Lightning finish the epoch, save, and exit.
    preempt_at, cancel_at = 40, recipe.random.randrange(51, STEPS)
    last = Path(recipe.train_with_faults(cancel_at, preempt_at)["checkpoint"])
    killed, *stopped = recipe.resumed_from()
    assert killed in AFTER_THE_KILL and stopped == [preempt_at, last_save_before(cancel_at)]

    assert last.name == unbroken.name
    assert_same(load(last)["state_dict"], load(unbroken)["state_dict"])
    assert logged_steps(recipe.files, "loss") == set(range(STEPS))


def test_accelerate_finds_its_own_checkpoint(project):
    recipe = Recipe(project, "accelerate")
    expected = load(recipe.train_unbroken() / "model.safetensors")
    last = kill_and_cancel(recipe)
    assert last.name == "checkpoint_5"
    assert_same(load(last / "model.safetensors"), expected)
    assert_same(load(recipe.files / "model.safetensors"), expected)


def test_deepspeed_finds_its_own_checkpoint(project):
    recipe = Recipe(project, "deepspeed")
    unbroken = recipe.train_unbroken()
    last = kill_and_cancel(recipe)
    assert last.name == (last.parent / "latest").read_text() == f"global_step{STEPS}"
    model = "mp_rank_00_model_states.pt"
    assert_same(load(last / model)["module"], load(unbroken / last.name / model)["module"])


@pytest.mark.slow
def test_lightning_takes_uneven_nodes_by_the_recipe(project):
    shutil.copytree(ROOT / "examples/lightning", project.folder / "code")
    cluster = json.dumps(project.job["cluster"] | {"nodes": "a:2,b:1"})
    code, result = project.cli("run", "code/uneven.yaml", "--set", f"cluster={cluster}")
    # Each rank has a third of the 160 samples, in batches of 8.
    assert code == 0 and load(Path(result["checkpoint"]))["global_step"] == 6 * 7
    assert result["metrics"]["loss"] > 0


@pytest.mark.parametrize(
    "without", [pytest.param("--async-save", marks=pytest.mark.slow), None], ids=["save", "async"]
)
def test_fsdp_gets_back_the_shards_of_both_nodes(project, without):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    def model(checkpoint):
        dcp_to_torch_save(checkpoint, project.folder / "whole.pt")
        return load(project.folder / "whole.pt")["training"]["model"]

    recipe = Recipe(project, "fsdp", without)
    expected = model(recipe.train_unbroken() / f"step-{STEPS}")
    assert_same(model(kill_and_cancel(recipe)), expected)
