"""The feed beside that of the last release, which is taken from git's history."""

import os
import subprocess
import sys

import torch

from nodestage.trainer import ImageLoader
from support import write_tree
from support.data import picture
from support.release import unpack_release

# Both kinds of crop, on one rank and on the last of three.
CASES = [(size, rank, world) for size in (16, 72) for rank, world in (("0", "1"), ("2", "3"))]
RECORD = """
import inspect, itertools, os, sys, torch
from nodestage.trainer import ImageLoader

assert inspect.getfile(ImageLoader).startswith(os.environ["PYTHONPATH"])
found = []
for size, os.environ["RANK"], os.environ["WORLD_SIZE"] in {cases}:
    loader = ImageLoader(sys.argv[1], batch_size=8, image_size=size, seed=7, device="cpu")
    next(iter(loader))
    state = loader.state_dict()
    found.append((state, [list(b) for b in itertools.chain(loader, loader, loader.validation())]))
torch.save(found, sys.argv[2])
"""


def test_from_a_released_state_it_yields_the_release_s_very_pixels(tmp_path, monkeypatch):
    for n in range(32):
        image = picture("red", (40 + 13 * n, 300 - 7 * n), "JPEG" if n % 4 else "PNG", seed=n)
        write_tree(tmp_path / "data", {f"{'train' if n < 27 else 'val'}/{n % 3}/{n}.jpg": image})
    subprocess.run(
        [sys.executable, "-c", RECORD.format(cases=CASES), "data", "recorded.pt"],
        cwd=tmp_path,
        env={**os.environ, **unpack_release(tmp_path / "released")},
        check=True,
    )

    recorded = torch.load(tmp_path / "recorded.pt")
    for (size, rank, world), (state, expected) in zip(CASES, recorded, strict=True):
        monkeypatch.setenv("RANK", rank)
        monkeypatch.setenv("WORLD_SIZE", world)
        loader = ImageLoader(tmp_path / "data", batch_size=8, image_size=size, seed=7, device="cpu")
        loader.load_state_dict(state)
        assert loader.state_dict() == state and len(expected) == 3 + 4 + 1
        found = [list(batch) for batch in (*loader, *loader, *loader.validation())]
        torch.testing.assert_close(found, expected, atol=0, rtol=0)
