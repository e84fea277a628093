"""Job files that are beyond the limits, or mutated: each is read, or refused as a job error."""

import json
import subprocess
import sys

import pytest
import yaml

from nodestage import JobError
from nodestage.clusters.slurm.queue import JobState, read_grants, read_squeue
from nodestage.control.plan import plan_training
from nodestage.spec import load_job
from nodestage.spec.hostlists import read_hostfile
from nodestage.spec.values import parse_nodes
from nodestage.system.redaction import public_url, url_secrets
from nodestage.system.units import parse_rate, parse_seconds, parse_size, parse_slurm_time
from support.fuzz import mutations

PIECES = (
    *":-[]{},&*!|>'\"#\n\t ?%@\\/.=~$\0\r²٣\u00a0\u2028😀",
    *("<<: ", "&a ", "*a", "- ", ": ", "\n  ", "${", "://", "::", "1e999", "nan", "9" * 400),
    *('"\\ud800"', '"\\0"', "null", "[]", "{}", "''", "-1", "0"),
)
COMMON = """\
datasets:
  a: {source: "https://u:p@h:80/x.tar?sig=1", storage_options: &a {timeout: 1.5}, include: "*.a, b"}
  b: s3://bucket/b
origin: {bandwidth: 4Gbit/s}
train:
  command: python -c '{a}' "x y"
  env: {A: b}
  stop_grace: 1.5 min
output: file:///out
"""
CLUSTERS = {
    "local": "nodes: [a:2, b]\n  cache_limit: 500 GB\n  scratch: ~/x",
    "ssh": "nodes: g[08-09,2]:2\n  ssh_options: -J x\n  image: a.sif\n  mounts: [/a:/b]",
    "slurm": "nodes: 2\n  time: 1:30:00\n  sbatch_args: [--comment 'a b']\n  memory_per_rank: 1G",
    "kubernetes": "image: x\n  claims: {a: one}\n  node_selector: a=b\n  run_as_user: 5",
}


@pytest.mark.parametrize("kind", CLUSTERS)
def test_a_mutated_job_is_read_or_refused(tmp_path, kind):
    file, outcomes = tmp_path / "job.yaml", set()
    for text in mutations(f"cluster:\n  kind: {kind}\n  {CLUSTERS[kind]}\n{COMMON}", 150, PIECES):
        file.write_text(text)
        try:
            job = load_job(str(file), training=True)
        except JobError as error:
            assert str(error).startswith(str(file)), text
            outcomes.add("refused")
            continue
        except Exception as error:
            raise AssertionError(text) from error
        outcomes.add("read")
        if job.cluster.kind in ("ssh", "slurm") and not job.cluster.image:
            plan = plan_training(job)
            json.dumps(plan.request.job.to_json(), allow_nan=False)
            plan.cluster.render(plan.request).encode()
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize(
    ("parse", "good"),
    [
        (parse_size, "1.5 GiB"),
        (parse_rate, "200 Mbit/s"),
        (parse_seconds, "1:30:00"),
        (parse_slurm_time, "2-01:30"),
        (parse_nodes, "head:2,gpu[08-11,20]:8,r[1-2]n[1-2]"),
        (lambda text: parse_nodes(read_hostfile(text)), "a slots=2 max_slots=4\nb:1 # c\nb\n"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_mutated_value_is_read_or_refused(parse, good):
    for text in mutations(good, 1000, PIECES):
        try:
            assert parse(text) not in (None, {}, float("inf")), text
        except ValueError as error:
            assert "; " in str(error) or " must " in str(error) or "nodes" in str(error), text


def test_other_people_s_text_in_slurm_s_answers_changes_nothing():
    grant = "\n   Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:2(IDX:0-1)"
    for name in mutations("my job", 500, [p for p in PIECES if p.isprintable()] + ["|"]):
        job = read_squeue(f"7|{name}|gpu|2|10:00|RUNNING|9:00|n[1-2]|None", None)
        assert (job.state, job.hosts, job.left_s) == (JobState.RUNNING, ["n1", "n2"], 540)
        assert [g.gpus for g in read_grants(f"JobId=7 JobName={name}{grant}")] == [2]


def test_a_password_is_found_in_any_url():
    for password in mutations("sesame", 500, [*":@%=&!$'+,;~é"]):
        url = f"https://me:{password}@host/a@b?id=1"
        assert public_url(url) == "https://host/a@b?id=1" and password in url_secrets(url)


def test_a_job_saved_as_json_keeps_its_emoji(tmp_path):
    (tmp_path / "job.json").write_text(json.dumps({"name": "😀 é", "datasets": {"a": "😀"}}))
    job = load_job(str(tmp_path / "job.json"), training=False)
    assert (job.name, job.datasets["a"].source) == ("😀 é", f"{tmp_path}/😀")


def test_a_large_real_job_is_within_the_limits(tmp_path):
    claims = {f"node-{n}": f"claim-{n}" for n in range(4096)}
    cluster = {"kind": "kubernetes", "image": "x", "claims": claims}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({"cluster": cluster}))
    assert len(load_job(str(tmp_path / "job.yaml"), training=False).cluster.nodes) == 4096


CAPPED = """
import resource, sys
from nodestage import JobError
from nodestage.spec import load_job
resource.setrlimit(resource.RLIMIT_DATA, (256 << 20, 256 << 20))
for path in sys.argv[1:]:
    try:
        print(load_job(path, training=False))
    except JobError as error:
        print(str(error).replace("\\n", " "))
"""


def test_bombs_are_refused_in_256_mib(tmp_path):
    def tower(item):
        return "\n".join(f"k{n}: &k{n} {item.replace('@', f'*k{n - 1}')}" for n in range(1, 30))

    bombs = {
        "#" * (1 << 20) + "\n": "over 1 MiB",
        f"k0: &k0 {'x' * 100_000}\n{tower('[@, @, @]')}": "repeats too much",
        f"k0: &k0 {{a: b}}\n{tower('{<<: [@, @, @]}')}": "repeats too much",
        "a: &a {<<: {<<: *a}}": "holds itself",
        "a: " + "[" * 500_000: "40 levels deep",
        "- " * 400_000: "40 levels deep",
        "cluster:\n nodes: n" + "[1-4096]" * 10_000: "more than 4096 nodes",
        "cluster:\n nodes: a" + " " * 200_000 + "a\u00a0": "named twice",
        "".join(f"key{n}: 1\n" for n in range(3000)): "key19: unknown key",
    }
    for number, text in enumerate(bombs):
        (tmp_path / str(number)).write_text(text)
    command = [sys.executable, "-c", CAPPED, *map(str, range(len(bombs)))]
    said = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert [a for a, why in zip(said, bombs.values(), strict=True) if why not in a] == []
    assert max(map(len, said)) < 10_000
