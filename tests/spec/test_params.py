"""`train.params`, `train.requirements`, and jobs that are no files."""

from argparse import Namespace
from pathlib import Path

import pytest

from nodestage import JobError
from nodestage.cli.monitoring import locate_job
from nodestage.control.dry_run import describe
from nodestage.control.plan import plan_training
from nodestage.control.setup import setup_of
from nodestage.report.page import resolved_job
from nodestage.spec import load_job
from nodestage.spec.blocks import reading_blocks
from support import write_tree

SCRIPT = """\
train:
  code: .
  params: {lr: 2e-5, note: ""}
  command: [python, train.py, --lr, {params.lr}, [--note, "{params.note}"]]
output: runs/{params.lr}
"""


@pytest.fixture
def load(tmp_path, state):
    def load(text, *overrides):
        write_tree(tmp_path, {"job.yaml": text})
        return load_job(str(tmp_path / "job.yaml"), overrides, training=True)

    return load


def arguments(job):
    return describe(plan_training(job))["ranks"][0]["command"][2:]


def test_values_reach_the_command_and_the_output_as_typed(load, tmp_path):
    job = load(SCRIPT)
    assert (arguments(job), job.output) == (["--lr", "2e-5"], f"{tmp_path}/runs/2e-05")
    assert load(SCRIPT, "train.lr=1e-4").output == load(SCRIPT, "train.lr=0.0001").output
    text = "${HOME} {params.lr} {node.index}"
    job = load(SCRIPT, "train.lr=${HOME}", f"train.params.note={text}")
    assert arguments(job) == ["--lr", "${HOME}", "--note", text]
    assert (job.output, job.title) == (f"{tmp_path}/runs/${{HOME}}", "job lr=${HOME}")


def test_commands_that_only_find_the_job_find_the_trial(tmp_path):
    edited = SCRIPT.replace("code: .", "requirements: gone.txt").replace("s.note", "s.half")
    write_tree(tmp_path, {"job.yaml": edited})
    args = Namespace(job=str(tmp_path / "job.yaml"), set=["train.params.lr=0.5"])
    assert locate_job(args).output == f"{tmp_path}/runs/0.5"
    args.set = ["train.params.lrr=0.5"]  # or this would cancel the wrong trial
    with pytest.raises(JobError, match="Did you mean lr"):
        locate_job(args)


def test_the_trainer_s_keys_take_them_too(load):
    text = "datasets: {a: x}\ntrain:\n  params: {rate: 1}\n  lr: {params.rate}\noutput: o"
    assert load(text, "train.params.rate=3e-2").train.lr == 0.03
    assert load(text, "train.lr=2", "output=o{params.rate}").train.lr == 2


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("train.params.lrr=1", "lrr: nothing in the job uses this. Did you mean lr?"),
        ("train.params.lr=", "line 5: output: `train.params` has no lr; add it"),
        ("train.params.lr=..", "fit for a folder's name"),
        ("train.params.lr=[1, 2]", "one number or text"),
        ("output=o${params.lr}", r"remove the \$"),
        ("datasets.a=x{params.lr}", "work only in `name`, `output` and `train`"),
        ("train.command=", "the trainer would not get this; add `lr: {params.lr}`"),
        ("train.requirements=[a @ ./a]", "must be absolute"),
        ("train.requirements=[-f wheels]", "must be absolute"),
        ("train.requirements=peft", "To name packages here, write a list"),
        ("train.requirements=[-e .]", r"requirements\[0\]: this is no package"),
    ],
)
def test_mistakes_are_named(load, override, said):
    with pytest.raises(JobError, match=said):
        load(SCRIPT, override)


def test_without_params_the_braces_are_text(load):
    assert arguments(load('train: {command: [a, b, "{params.x}"]}\noutput: o')) == ["{params.x}"]


def test_other_trials_outputs_are_no_code(load, tmp_path, monkeypatch):
    monkeypatch.setenv("RUNS", str(tmp_path))
    others = ["a/b/records/0001.claim.json", "a/b/big", "a/c/packages/key-sum.tar.gz"]
    write_tree(tmp_path, dict.fromkeys([*others, "nets/x/a.py"], ""))
    job = load(SCRIPT.replace("runs/", "${RUNS}/"), "train.lr=org/name")
    assert list(plan_training(job).request.code.contents()) == ["job.yaml", "nets/x/a.py"]


def test_a_requirements_file_reads_as_pip_reads_it_and_its_login_stays_secret(load, tmp_path):
    url = "https://me:hidden-login@127.0.0.1/simple"
    text = (
        f"# ours\r\n-i {url}\r\npeft==1 \\\r\n  --hash=sha256:00  # pinned\r\n\r\na @ {url}#x\r\n"
    )
    (tmp_path / "r.txt").write_text(text, "utf-16")  # as PowerShell's `pip freeze >` saves it
    job = load(SCRIPT, "train.requirements=r.txt")
    assert job.train.requirements == [f"-i {url}", "peft==1 --hash=sha256:00", f"a @ {url}#x"]
    assert "hidden-login" in plan_training(job).request.secrets.values()
    assert "hidden-login" not in resolved_job(job) + str(describe(plan_training(job)))
    assert "hidden-login" not in str(setup_of(plan_training(job)))
    (tmp_path / "r.txt").write_text("a\ngit+https://hidden-token@127.0.0.1/a.git")
    with pytest.raises(JobError, match=r"r.txt, entry 2") as refused:
        load(SCRIPT, "train.requirements=r.txt")
    assert "hidden" not in str(refused.value)


def test_a_mapping_is_a_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = load_job({"datasets": {"a": Path("x")}, "train": {"lr": 1e-5}}, training=False)
    assert (job.datasets["a"].source, job.train.lr) == (f"{tmp_path}/x", 1e-5)
    with pytest.raises(JobError, match=r"the job: train.lrr: unknown key. Did you mean lr\?"):
        load_job({"train": {"lrr": 1}}, training=False)
    with pytest.raises(JobError, match="holds only text"):
        load_job({"name": object()}, training=False)


def test_a_job_s_block_needs_a_folder_and_its_own_kind():
    with reading_blocks(lambda kind, name: {"text": "datasets: {a: x}", "folder": "here"}):
        with pytest.raises(JobError, match="its folder must be an absolute path"):
            load_job("prefect.blocks.nodestage-job.a", training=False)
        with pytest.raises(JobError, match=r"named like prefect.blocks.nodestage-job.NAME"):
            load_job("prefect.blocks.nodestage-cluster.a", training=False)
