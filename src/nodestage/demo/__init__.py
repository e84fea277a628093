"""The demo: a job file, and a sample of Fashion-MNIST (see NOTICE) for it to stage."""

from __future__ import annotations

import json
from pathlib import Path

from nodestage.errors import explain

SAMPLE = Path(__file__).with_name("fashion-mnist-sample.tar.xz")

_JOB = """\
name: demo
cluster:
  nodes: a:2,b:1            # two nodes on this machine, with three ranks between them
  scratch: scratch
  allow_filesystems: any    # so that the demo runs in a container too
datasets:
  fashion:
    source: {source}
train:
  model: nodestage.trainer.small:small_cnn
  device: cpu
  image_size: 28
  epochs: 5
  batch_size: 64
  lr: 0.1
  keep_checkpoints: 2
output: output
"""


def write_demo(folder: Path) -> Path:
    """Write the job file, unless the folder has one that the user may have edited."""
    job = folder / "demo.yaml"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not job.exists():
            source = json.dumps(str(SAMPLE), ensure_ascii=False)
            job.write_text(_JOB.format(source=source), encoding="utf-8")
    except OSError as error:
        raise explain(error, f"Cannot write the demo to {folder}") from error
    return job
