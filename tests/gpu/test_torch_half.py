"""Steps, collectives, precision and checkpoints on synthetic input, with torch alone.

On the GPUs if there are any, and else on the CPU. Run it with Python or with pytest.
"""

import copy
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

NOT_NEEDED = ("nvidia.dali", "timm", "prefect", "pydantic", "yaml", "fsspec", "pytest")
STEPS, SAMPLES = 12, 16


def test_it_learns_saves_from_the_device_and_resumes():
    import torch

    world = min(torch.cuda.device_count(), 3) or 1
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            subprocess.Popen(
                [sys.executable, __file__, folder],
                env={**env, "WORLD_SIZE": str(world), "RANK": str(n), "LOCAL_RANK": str(n)},
            )
            for n in range(world)
        ]
        try:
            assert [rank.wait(380) for rank in ranks] == [0] * world
        finally:
            for rank in ranks:
                rank.kill()


def one_rank(folder):
    import numpy as np
    import torch
    from torch import nn

    from nodestage.protocol.timing import Timing
    from nodestage.trainer import state
    from nodestage.trainer.group import RankGroup
    from nodestage.trainer.learner import Learner
    from nodestage.trainer.order import Batch
    from nodestage.trainer.recipe import Position
    from nodestage.trainer.saver import Saver
    from nodestage.trainer.signature import DataSignature
    from nodestage.trainer.small import small_cnn

    cuda, position = torch.cuda.is_available(), Position.from_environment()
    group = RankGroup(position, cuda, Timing())
    assert torch.distributed.get_backend() == ("nccl" if cuda else "gloo")
    layout = torch.channels_last if cuda else torch.contiguous_format

    def check_precision(layer, inputs, output):
        assert (output.dtype != torch.float32) == cuda and layer.weight.dtype == torch.float32

    def start(seed):
        torch.manual_seed(seed + position.rank)
        model = small_cnn(3).to(group.device, memory_format=layout)
        next(m for m in model if isinstance(m, nn.Conv2d)).register_forward_hook(check_precision)
        optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)
        progress = state.TrainerState(DataSignature(list("abc"), SAMPLES, 1000, []), "sgd")
        return progress, (model, optimizer, group.scaler)

    def synthetic():
        labels = torch.randint(3, (SAMPLES,), device=group.device)
        images = torch.rand(SAMPLES, 3, 28, 28, device=group.device)
        images += nn.functional.one_hot(labels, 3)[:, :, None, None]
        batch = Batch(0, np.arange(SAMPLES), SAMPLES, 2 * SAMPLES * position.world)
        return images.contiguous(memory_format=layout), labels, batch

    def train(learner, steps):
        for step in steps:
            group.seed(100 * step + position.rank)
            learner.step(synthetic, 0.02)

    progress, parts = start(0)
    learner = Learner(*parts[:2], group, parts=2, label_smoothing=0.1)
    learner.dry_run(synthetic())
    train(learner, range(STEPS))
    timed = learner.stopwatch.speed(position.rank, "a")
    assert 0 < timed.compute_ms < timed.step_ms and 0 < timed.data_wait < 1, timed
    assert len(set(group.gather(parts[0][0].weight.sum().item()))) == 1

    progress.step, expected = STEPS, copy.deepcopy(parts[0].state_dict())
    saver = Saver(folder)
    if position.rank == 0:
        saver.preallocate(state.tensors_of(*parts))
        saver.save(["step"], state.files_of(progress, *parts))
    train(learner, range(STEPS, STEPS + 3))  # while it is being written
    saver.wait()
    validated = learner.validate([synthetic() for _ in range(position.rank + 1)], lambda: False)
    assert validated.val_top1 > 0.9, validated
    assert learner.validate([synthetic()], lambda: position.rank == position.world - 1) is None
    saved = torch.load(folder / "step/model.pt", weights_only=True)
    assert all(tensor.is_cpu and tensor.is_contiguous() for tensor in saved.values())
    if position.rank == 0:
        torch.testing.assert_close(saved, expected, atol=0, rtol=0, check_device=False)

    now, again = start(1)
    assert state.resume(folder / "step", state.read_state(folder / "step"), now, *again) == []
    train(Learner(*again[:2], group, parts=2, label_smoothing=0.1), range(now.step, STEPS + 3))
    weights = [dict(each[0].named_parameters()) for each in (parts, again)]
    torch.testing.assert_close(*weights, atol=5e-3 * cuda, rtol=0)  # cuDNN's kernels vary
    group.close()


if __name__ == "__main__":
    if len(sys.argv) > 1:
        sys.modules.update(dict.fromkeys(NOT_NEEDED))  # importing one now fails
        one_rank(Path(sys.argv[1]))
    else:
        test_it_learns_saves_from_the_device_and_resumes()
        print("The torch half has passed.")
