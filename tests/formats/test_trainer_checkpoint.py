"""`trainer-1/` is what release 0.1.0 stored for this job, at step 6 of 8, and its last weights."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from support import write_tree
from support.layouts import noise

STORED = Path(__file__).with_name("trainer-1")


@pytest.mark.usefixtures("api")
def test_a_job_that_was_checkpointed_in_format_1_goes_on_exactly_whatever_its_speed_keys(project):
    shutil.copytree(STORED, project.folder, dirs_exist_ok=True)
    pictures = {
        f"{split}/{'rgb'[n % 3]}/{n}.ppm": noise(n % 3, n + count)
        for split, count in (("train", 29), ("val", 5))
        for n in range(count)
    }
    project.dataset(write_tree(project.folder / "pictures", pictures))
    train = {"code": "code", "model": "nets:tiny", "image_size": 8, "batch_size": 8, "lr": 0.02}
    speed = {"loader_threads": 3, "prefetch": 1, "decode": "cpu", "check_images": "decode"}
    result = project.set(train={**train, **speed, "epochs": 2}, output="out").train()

    summary = result["training"]
    assert [summary[key] for key in ("resumed_from", "step", "notes")] == [6, 8, []]
    assert summary["loss"] == pytest.approx(0.6116, abs=1e-4)
    lines = (project.output / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["samples"] for line in lines] == [29, 29]
    torch.testing.assert_close(
        torch.load(f"{result['checkpoint']}/model.pt", weights_only=True),
        torch.load(STORED / "model-at-the-end.pt", weights_only=True),
        atol=1e-4,  # for other processors' rounding
        rtol=1e-3,
    )
