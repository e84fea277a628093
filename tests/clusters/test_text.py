"""A job's text stays text in all that is submitted."""

import json
import os
import shlex
import subprocess

import pytest
import yaml

from nodestage.control.dry_run import as_text, describe
from nodestage.control.plan import plan_training
from nodestage.spec import load_job
from support import write_tree
from support.slurm_lab import SRUN

TEXT = 'it\'s "é" `touch x` $(touch x) ; & | * ? \\ #1 %j {a} [b] <c> !!'
RECORDER = '#!/bin/sh\nprintf "%s\\n" "$@" >"$RECORD"\n'


def plan_with_text(project, **cluster):
    project.job["cluster"] = {"nodes": "a", **cluster}
    project.dataset(project.folder / TEXT / "data").script("", TEXT, env={"A": TEXT})
    project.set(name=f"{TEXT}\n#SBATCH -N9\n---", output=f"{TEXT}/out")
    return plan_training(load_job(str(project.file), training=True))


@pytest.mark.parametrize("kind", ["ssh", "slurm"])
def test_in_a_start_script(project, kind):
    """The script really runs, with stand-ins for `srun` and `apptainer`."""
    odd = project.folder / TEXT
    keys = {"image": f"/{TEXT}", "python": f"/p {TEXT}", "container_args": ["--env", f"A={TEXT}"]}
    plan = plan_with_text(project, kind=kind, scratch=str(odd), mounts=[f"/m {TEXT}"], **keys)
    run, bundle = odd / "scope/name/run", odd / "bundles" / plan.request.bundle.digest
    for folder in (run / "nodes/a", bundle):
        folder.mkdir(parents=True)
    tools = write_tree(project.folder / "tools", {"srun": SRUN, "apptainer": RECORDER})
    for tool in tools.iterdir():
        tool.chmod(0o755)
    env = {"PATH": f"{tools}:{os.defpath}", "RECORD": str(record := project.notes / "record")}
    script = plan.cluster.render(plan.request)
    shell = "sh" if kind == "ssh" else "bash"
    subprocess.run([shell, "-c", script], cwd=run, env={**env, "HOME": str(odd)}, check=True)
    _, _, mounts, _, *words = record.read_text().splitlines()
    assert {f"/m {TEXT}:/m {TEXT}", f"{odd}:{odd}"} < set(mounts.split(","))
    assert words[:4] == ["--env", f"A={TEXT}", f"/{TEXT}", "env"]
    assert words[5:9] == [f"/p {TEXT}", str(bundle), "agent", f"{run}/nodes/a"]
    assert not list(project.folder.rglob("x"))


def test_in_sbatch_s_directives(project):
    keys = {"account": TEXT, "constraint": "a&(b|c)", "sbatch_args": ["--comment", TEXT]}
    plan = plan_with_text(project, kind="slurm", **keys)
    lines = plan.cluster.render(plan.request).splitlines()
    words = [w for line in lines if line[:7] == "#SBATCH" for w in shlex.split(line[7:], True)]
    assert {f"--account={TEXT}", "--constraint=a&(b|c)"} < set(words) and "-N9" not in words
    assert words[-2:] == ["--comment", TEXT]


@pytest.mark.parametrize("text", [TEXT, "0777", "1e3", "no", "~", "a: b", "x\n---\ny: \u2028\x85"])
def test_in_a_manifest(project, text):
    project.job["cluster"] = {"kind": "kubernetes", "image": "x", "nodes": "a", "gpus": False}
    project.job["cluster"]["pod"] = {"metadata": {"annotations": {"note": text}}}
    project.script("", text).set(name=text).file.write_text(json.dumps(project.job))
    printed = as_text(describe(plan_training(load_job(str(project.file), training=True))))
    (job,) = yaml.safe_load_all(printed)
    assert job["spec"]["template"]["metadata"]["annotations"]["note"] == text
