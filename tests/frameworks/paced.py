"""Run a training script unchanged, and stop it at the steps that a test has chosen.

    python paced.py train.py ARGUMENT...

The examples train in under a second, so a test could not otherwise pick its moment. The step's
number is the optimizer's own count, which goes on from where it was only if it was restored.
"""

import atexit
import gc
import json
import os
import runpy
import signal
import sys
import threading
import time
from pathlib import Path

NOTES = Path(os.environ["TEST_NOTES"])
ATTEMPT, RANK = os.environ.get("NODESTAGE_ATTEMPT", "alone"), int(os.environ["RANK"])
PLAN = {} if ATTEMPT == "alone" else json.loads((NOTES / "plan.json").read_text()).get(ATTEMPT, {})


def wait_for_sigterm():
    """Be a long step, within which SIGTERM arrives. The script's own handler takes it."""
    read, write = os.pipe()
    os.set_blocking(write, False)
    signal.set_wakeup_fd(write)
    (NOTES / f"waiting-{ATTEMPT}-{RANK}").touch()
    while os.read(read, 1)[0] != signal.SIGTERM:
        pass
    time.sleep(0.5)
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):  # Hugging Face's handler acts 3 s later
            thread.join()


def after_step(optimizer, *_):
    if not optimizer.param_groups[0]["lr"]:  # torch's way of making an optimizer's empty state
        return
    step = int(next(iter(optimizer.state.values()))["step"])
    with open(NOTES / f"steps-{ATTEMPT}-{RANK}", "a") as file:
        print(step, file=file)
    while step == PLAN.get("pause_at") and not (NOTES / "go").exists():
        time.sleep(0.05)
    if step == PLAN.get("kill_at") and PLAN["victim"] == RANK:
        threading.Timer(PLAN["delay_s"], os.kill, (os.getpid(), signal.SIGKILL)).start()
    if step == PLAN.get("stop_at"):
        wait_for_sigterm()


gc.disable()  # imports are most of a rank's time here, and collecting slows them
atexit.register(gc.freeze)
from torch.optim.optimizer import register_optimizer_step_post_hook  # noqa: E402

if "DS_ACCELERATOR" in os.environ:
    import deepspeed

    # It would spend minutes compiling an all-reduce that only serves ranks on one node.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

register_optimizer_step_post_hook(after_step)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
