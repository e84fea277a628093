import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodestage.errors import JobError
from nodestage.spec import load_job
from nodestage.spec.hostlists import expand, split_list
from nodestage.system.units import parse_slurm_time

POD = "kind: kubernetes, image: x"
NINE_SHAPES = ",".join(f"n{n}:{n}" for n in range(1, 10))


def cluster(tmp_path, keys):
    (tmp_path / "job.yaml").write_text(f"cluster: {{{keys}}}")
    return load_job(str(tmp_path / "job.yaml"), training=False).cluster


def test_host_lists_expand_as_scontrol_does():
    hosts = [h for item in split_list("head,gpu[08-11,20],r[1-2]n[1-2]") for h in expand(item)]
    assert " ".join(hosts) == "head gpu08 gpu09 gpu10 gpu11 gpu20 r1n1 r1n2 r2n1 r2n2"


@pytest.mark.parametrize(
    ("keys", "said"),
    [("ranks_per_node: 1000000000", "9,?999"), ("nodes: 'a[1-4096]:9999'", "may have 65,536")],
)
def test_more_ranks_than_a_plan_could_list_are_refused(tmp_path, keys, said):
    with pytest.raises(JobError, match=said):
        cluster(tmp_path, keys)


@given(st.integers(0, 900), st.integers(0, 50), st.integers(1, 5))
def test_a_range_keeps_its_width(first, more, width):
    hosts = expand(f"n[{first:0{width}}-{first + more:0{width}}]")
    assert hosts == [f"n{number:0{width}}" for number in range(first, first + more + 1)]


@given(st.text("n019-,[] ", max_size=24))
def test_any_host_list_is_read_or_refused(text):
    try:
        assert all(expand(item) for item in split_list(text))
    except ValueError as error:
        assert "nodes" in str(error)


@pytest.mark.parametrize(
    ("text", "seconds"),
    {
        "30": 1800,
        "30:15": 1815,
        "1:30:00": 5400,
        "2-1": 176400,
        "2-0:30": 174600,
        "90m": 5400,
    }.items(),
)
def test_times_mean_what_they_mean_to_slurm(text, seconds):
    assert parse_slurm_time(text) == seconds


@pytest.mark.parametrize(
    "content",
    [
        b"a slots=2 max_slots=8\nb slots=1",
        b"# hosts\r\n\r\na:2  # two\r\nb\r\n",
        b"a\nb\na\n",
        b"\ta\t2\n b , 1",
        "a SLOTS = 2\rb: 1\r".encode("utf-16"),
    ],
)
def test_host_files(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content)
    assert cluster(tmp_path, "kind: ssh, hostfile: hosts").ranks_by_node() == {"a": 2, "b": 1}


def test_a_bad_host_file_is_refused_by_line(tmp_path):
    (tmp_path / "hosts").write_text("a slots=2\nb slots=many")
    with pytest.raises(JobError, match=r"cluster\.hostfile: hosts: line 2 "):
        cluster(tmp_path, "kind: ssh, hostfile: hosts")


def test_nodes_that_are_set_for_one_run_replace_the_host_file(tmp_path):
    (job := tmp_path / "job.yaml").write_text("cluster: {kind: ssh, hostfile: hosts}")
    assert load_job(str(job), ["cluster.nodes=c:3"], training=False).cluster.nodes == {"c": 3}


def test_what_the_nodes_expand_is_left_to_them(tmp_path):
    keys = "kind: slurm, scratch: $TMPDIR/x, python: ~/bin/python, shared: here, image: a.sif"
    spec = cluster(tmp_path, keys)
    assert (spec.scratch, spec.python) == ("$TMPDIR/x", "~/bin/python")
    assert (spec.shared, spec.image) == (f"{tmp_path}/here", f"{tmp_path}/a.sif")


def test_claims_name_the_nodes_if_nothing_else_does(tmp_path):
    spec = cluster(tmp_path, f"{POD}, claims: {{a: one, b: two}}, ranks_per_node: 2")
    assert spec.ranks_by_node() == {"a": 2, "b": 2}


@pytest.mark.parametrize(
    ("keys", "said"),
    {
        "partition: gpu": "partition: this is for kind slurm",
        "kind: slurm, partiton: gpu": "Did you mean partition",
        "kind: ssh, nodes: 2": "ssh needs the hosts' names",
        "kind: ssh, nodes: '-oProxyCommand=x'": "is not NAME:RANKS",
        "kind: ssh, nodes: 'n[1-9999]'": "not a range of nodes",
        'kind: slurm, account: "a\\n#SBATCH -N9"': "account: this must be on one line",
        "kind: slurm, gres: 'gpu:2'": "the count comes from",
        "kind: slurm, time: 5, save_before: 5m": "leaves no time to train",
        "kind: slurm, sbatch_args: -J mine": "with -J, nodestage could not",
        "kind: kubernetes": "need an image",
        f"{POD}, host_path: /dev/nvme0n1": "not a device",
        f"{POD}, host_path: /x, claim_class: y": "keep one of the two",
        f"{POD}, nodes: 'a,b', claims: {{a: one}}": "b has no claim",
        f"{POD}, claims: {{a: one, b: one}}": "its own claim",
        f"{POD}, pod: {{hostNetwork: true}}": "put hostNetwork under",
        f"{POD}, pod: {{spec: [x]}}": "must be a block",
        f"{POD}, admission: kueue": "LocalQueue",
        f"{POD}, admission: appwrapper, nodes: 9": "holds 8 pod sets",
        f"{POD}, admission: kueue, queue: q, nodes: '{NINE_SHAPES}'": "8 pod sets",
    }.items(),
)
def test_mistakes(tmp_path, keys, said):
    with pytest.raises(JobError, match=f"line 1: cluster.*{said}"):
        cluster(tmp_path, keys)
