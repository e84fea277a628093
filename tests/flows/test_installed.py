"""Installed as users install it, outside the checkout. The second test fetches packages.

OLDEST_PYTHON names a Python 3.10, unless python3.10 is on PATH.
"""

import json
import os
import re
import subprocess
import sys

import pytest
import tomllib

from support import ROOT, wait_for, write_tree
from support.deployed import served

pytestmark = pytest.mark.timeout(1800)


def install(folder, *wanted, python=sys.executable):
    subprocess.run([python, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "-q", *wanted], check=True, cwd=folder)
    return folder / "bin/nodestage"


@pytest.mark.services
def test_from_a_wheel_the_demo_runs_as_a_deployment(project):
    """The packages, torch among them, are borrowed from this environment."""
    source, venv = project.folder / "clone", project.folder / "venv"
    subprocess.run(["git", "clone", "-q", ROOT, source], check=True)
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*build, source], check=True, cwd=project.folder)
    nodestage = install(venv, "--no-deps", *project.folder.glob("*.whl"))
    (site,) = venv.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text("\n".join(p for p in sys.path if p.endswith("-packages")))
    with served([nodestage], project) as (api, _):
        assert api.wait(api.start("train"), 900)["type"] == "COMPLETED"
        assert not any(s["active"] for d in api.post("/deployments/filter") for s in d["schedules"])
    output = project.folder / "state/demo/output"
    training = json.loads((output / "records/0001.result.json").read_text())["training"]
    assert training["val_samples"] == 500 and training["val_top1"] >= 0.7
    report = (output / "report.html").read_text()
    assert "Top-1" in report and report.count("<figcaption>") > 8


@pytest.mark.slow
def test_from_a_git_url_at_the_oldest_versions_and_with_no_trainer(project):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert declared["requires-python"] == ">=3.10"
    oldest = [re.sub(">=", "==", each) for each in declared["dependencies"]]
    python = os.environ.get("OLDEST_PYTHON", "python3.10")
    nodestage = install(project.folder / "venv", f"git+file://{ROOT}", *oldest, python=python)
    for shell in ("bash", "zsh", "fish"):
        assert b"doctor" in subprocess.check_output([nodestage, "completion", shell])
    project.set(cluster={"nodes": "a:2,b:1"})
    project.dataset(write_tree(project.folder / "source", {"f": "1"})).script(
        """
        (notes / "ready").touch()
        until(lambda: resume or Path(env["NODESTAGE_SAVE_FLAG"]).exists())
        if rank == 0:
            (checkpoints / "c").write_text(sys.version)
        """
    )
    with served([nodestage], project, project.file) as (api, _):
        assert api.wait(api.start("prestage", then_train=True))["type"] == "COMPLETED"
        project.wait_for_note("ready")
        (run,) = api.runs_of("train")
        api.cancel(run["id"])
        assert api.wait(run["id"])["type"] == "CANCELLED"
        wait_for(lambda: not project.leftovers(), 60, "the clean-up")
        again = api.start("train")
        assert api.wait(again)["type"] == "COMPLETED"
        assert {"job-results", "job-staging"} <= set(api.artifacts(again))
        assert api.wait(api.start("sweep"))["type"] == "COMPLETED"
    assert (project.output / "checkpoints/0001-000001/c").read_text().startswith("3.10.")
    trainer = ["run", project.file, "--set", "train={}", "--set", "output=other"]
    done = subprocess.run([nodestage, *trainer], cwd=project.folder, capture_output=True, text=True)
    assert done.returncode == 1 and "`trainer` extra" in done.stderr
    assert "Traceback" not in done.stderr
