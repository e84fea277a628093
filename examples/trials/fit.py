"""Fit a line by gradient descent, and log the loss as JSON lines."""

import json
import sys
from pathlib import Path

points = [[float(n) for n in line.split(",")] for line in Path(sys.argv[1]).read_text().split()]
folder, lr = Path(sys.argv[2]), float(sys.argv[3])

slope = offset = 0.0
with (folder / "metrics.jsonl").open("w") as log:
    for step in range(100):
        errors = [(x, slope * x + offset - y) for x, y in points]
        slope -= lr * sum(2 * error * x for x, error in errors) / len(points)
        offset -= lr * sum(2 * error for _, error in errors) / len(points)
        loss = sum(error**2 for _, error in errors) / len(points)
        print(json.dumps({"step": step, "loss": loss}), file=log)
(folder / "line.ckpt").write_text(json.dumps([slope, offset]))
