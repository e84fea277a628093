"""`init`, `schema`, `completion`, and what the command line shows."""

import json
import re
import subprocess

import jsonschema
import pytest
import yaml

from nodestage.cli import main
from nodestage.cli.display import Pace
from nodestage.cli.init import KINDS, starter_job
from nodestage.cli.text import describe_progress
from nodestage.protocol.events import StagingProgress, TrainingProgress
from nodestage.spec import load_job
from nodestage.spec.schema import job_schema
from support import ROOT


@pytest.mark.parametrize("kind", KINDS)
def test_init_writes_a_valid_job_and_overwrites_none(kind, tmp_path, capsys):
    path = tmp_path / "new/job.yaml"
    assert main(["init", str(path), "--kind", kind]) == 0
    assert load_job(str(path), training=True).cluster.kind == kind
    assert f"`nodestage doctor {path}`" in capsys.readouterr().out
    path.write_text("mine")
    assert main(["init", str(path)]) == 2 and path.read_text() == "mine"
    assert "exists, and is left as it is" in capsys.readouterr().err


def test_with_no_command_the_commands_are_listed(capsys):
    assert main([]) == 2
    assert "run again to resume" in " ".join(capsys.readouterr().err.split())


def uncommented(kind):
    return re.sub(r"(?m)^( +)# (?= *\w+:)", r"\1", starter_job(kind))


def test_the_schema_takes_every_job_that_we_show_and_refuses_mistakes():
    jsonschema.Draft202012Validator.check_schema(job_schema())
    schema = jsonschema.Draft202012Validator(job_schema())
    pages = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    jobs = [*map(uncommented, KINDS), *re.findall(r"```yaml\n(.*?)```", pages, re.DOTALL)]
    jobs += [job.read_text() for job in ROOT.glob("examples/*/job.yaml")]
    jobs += ["cluster: file.yaml\ndatasets: {a: s3://b/k}", "cluster: {nodes: [a, b]}"]
    jobs += ["train: {command: [train, --epochs, 3], env: {N: 1}, stop_grace: 5m}"]
    for job in jobs:
        schema.validate(yaml.safe_load(job))
    for cluster in ROOT.glob("deployments/clusters/*"):
        schema.validate({"cluster": yaml.safe_load(cluster.read_text())})
    for mistake in (
        "trian: {}",
        "cluster: {kind: pbs}",
        "train: {epochs: -1}",
        "datasets: {a: {}}",
    ):
        assert not schema.is_valid(yaml.safe_load(mistake)), mistake


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ca", "cache cancel"),
        ("cache e", "evict"),
        ("run --fr", "--fresh"),
        ("run j", "job.yaml"),
        ("bench job.yaml --workload u", "unet3d"),
    ],
)
def test_bash_completes_commands_flags_and_files(typed, offered, tmp_path, capsys):
    assert main(["completion", "bash"]) == 0
    (tmp_path / "job.yaml").touch()
    script = f"""{capsys.readouterr().out}
        COMP_WORDS=(nodestage {typed}); COMP_CWORD={len(typed.split())}
        _shtab_nodestage; echo "${{COMPREPLY[@]}}"
    """
    said = subprocess.check_output(["bash"], input=script, text=True, cwd=tmp_path)
    assert sorted(said.split()) == offered.split()


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_the_other_shells_get_a_script_with_flags_and_choices(shell, capsys):
    assert main(["completion", shell]) == 0
    script = capsys.readouterr().out
    assert all(word in script for word in ("evict", "fresh", "unet3d"))


def test_progress_has_the_recent_rate_and_the_time_left():
    pace = Pace()
    rates = [pace.after(done, now) for now, done in ((0, 0), (50, 1), (60, 101), (200, 241))]
    assert rates == [None, None, 10, 1]
    staging = StagingProgress("data", done=1 << 20, total=91 << 20)
    assert describe_progress(staging, 1 << 20) == "1.0 MiB of 91.0 MiB, 1.0 MiB/s, 1 min 30 s left"
    early = TrainingProgress(activity="indexing")
    assert describe_progress(early, None) == "indexing"


def test_a_working_directory_that_is_gone_is_no_traceback(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    assert main(["plan", "job.yaml", "--json"]) == 1
    assert "No such file" in json.loads(capsys.readouterr().out)["error"]
