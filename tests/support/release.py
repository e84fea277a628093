"""The last release's code, taken from git's history."""

import subprocess

from support import ROOT

RELEASE = "17b4179"


def unpack_release(folder):
    """Write its package into the folder, and return the variables under which Python imports it."""
    (package := folder / "nodestage").mkdir(parents=True)
    for trees in ([f"{RELEASE}:src/nodestage"], [RELEASE, "flows", "tasks", "trainer"]):
        packed = subprocess.check_output(["git", "archive", *trees], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", package], input=packed, check=True)
    return {"PYTHONPATH": str(folder)}
