"""Saves once and fails. Resumed, it adds to what it saved."""

import os
import sys
import time
from pathlib import Path

checkpoints, resume = Path(os.environ["NODESTAGE_CHECKPOINTS"]), os.environ["NODESTAGE_RESUME"]
if resume:
    data = Path(os.environ["NODESTAGE_DATA_FOLDER"], "cats/1.txt").read_text()
    (checkpoints / "second").write_text(Path(resume).read_text() + data)
else:
    (checkpoints / "first").write_text("saved by 0.1.0\n")
    time.sleep(8)
    sys.exit("the first attempt fails")
