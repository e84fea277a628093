import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodestage import JobError
from nodestage.spec import load_job
from nodestage.spec.document import decode, parse
from support import ROOT

CLEAN = """\
name: café
cluster:
  nodes: a:2,b:1
  cache_limit: 500GiB
datasets:
  images:
    source: data/images.zip
train:
  epochs: 10
  lr: 0.001
output: out
"""


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides, training=True):
        path = tmp_path / "job.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_job(str(path), overrides, training=training)

    return load


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("  ", "\t"),
        CLEAN.replace(": ", ":\t"),
        CLEAN.replace("  ", "\u00a0\u00a0"),
        CLEAN.replace("\n", " \t\n"),
        f"---\n{CLEAN}---\n",
        CLEAN.replace("10", '"10"'),
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("500GiB", "500 gib"),
        CLEAN.replace("a:2,b:1", "{a: 2, b: 1}"),
        CLEAN.replace("a:2,b:1", "[a:2, b:1]"),
        CLEAN.replace("a:2,b:1", "a:2, b:1"),
        CLEAN.replace("\n    source:", ""),
        CLEAN.replace("  epochs: 10", "  <<: {epochs: 10, lr: 5}"),
    ],
    ids=lambda _: "",
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, saved):
    assert load(saved).model_dump() == load(CLEAN).model_dump()


def test_values_are_read_as_meant(load, tmp_path):
    job = load(CLEAN.replace("a:2,b:1", "10:2").replace("GiB", " GB").replace("café", "no"))
    assert job.cluster.nodes == {"10": 2}
    assert job.cluster.cache_limit == 500 * 10**9
    assert job.name == "no"
    assert job.datasets["images"].source == f"{tmp_path}/data/images.zip"
    assert job.output == f"{tmp_path}/out"


def test_a_command_keeps_its_words_as_typed(load):
    job = load("train:\n  command: [x, 010, 1e3, yes, null, '', {images}, '{a: b}']\noutput: o")
    assert job.train.command == ["x", "010", "1e3", "yes", "null", "", "{images}", "{a: b}"]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("epochs", "epocs", "line 9: train.epocs: unknown key. Did you mean epochs?"),
        ("source", "sorce", "line 7: datasets.images.sorce: unknown key. Did you mean source?"),
        (
            "  lr:",
            "lr:",
            "line 10: lr: unknown key here; check its indentation. Did you mean train.lr",
        ),
        ("lr: 0.001", "epochs: 3", "line 10: train.epochs is also on line 9"),
        ("10", "ten", "line 9: train.epochs: this must be a whole number (found 'ten')"),
        ("10", "-1", "line 9: train.epochs: this must be greater than or equal to 0"),
        ("500GiB", "lots", "line 4: cluster.cache_limit: 'lots' is not a size"),
        ("a:2,b:1", "a:2,a:1", "line 3: cluster.nodes: a is named twice"),
        ("a:2,b:1", "a:0", "line 3: cluster.nodes: 'a:0' is not NAME:RANKS"),
        ("a:2,b:1", "../x:1", "line 3: cluster.nodes: '../x:1' is not NAME:RANKS"),
        ("lr: 0.001", "optimizer: adam", "line 10: train.optimizer: 'adam' is not available"),
        ("lr: 0.001", "dataset: image", "there is no dataset image. Did you mean images?"),
        ("lr: 0.001", "batch_size: 2", "line 10: train.batch_size: this is shared by 3 ranks"),
        ("lr: 0.001", "command: [x]", "line 9: train.epochs: only the built-in trainer reads"),
        ("lr: 0.001", "command: a && b", "line 10: train.command: no shell runs this"),
        ("lr: 0.001", "command: [x, {images}/train]", "Put quotes around a value with braces"),
        ("lr: 0.001", "command: [x, -n={node.ranks}]", "Put quotes around a value with braces"),
        ("lr: 0.001", "ignore: *.txt", "Put quotes around a value that begins with *"),
        ("lr: 0.001", "ignore: [a, *_mask.png]", "Put quotes around a value that begins with *"),
        ("lr: 0.001", "checkpoint_pattern: **/*.ckpt", "around a value that begins with *"),
        ("lr: 0.001", "lr: *rate", "undefined alias 'rate'. Check the indentation"),
        ("lr: 0.001", "command: [[x, '{resume}']]", "the program cannot be left out"),
        ("lr: 0.001", "command: [x, []]", "line 10: train.command: item 2 is an empty list"),
        ("lr: 0.001", "command: [x, [a, ['{resume}']]]", "item 2 has a list within a list"),
        ("lr: 0.001", "command: [x, [{a: b}]]", "item 2 must be text; put quotes around it"),
        ("lr: 0.001", "command: [x, [-r, '{resum}']]", "this has none. Did you mean {resume}?"),
        ("lr: 0.001", "command: [x, --sizes, [1, 2]]", "put quotes around them if they are text"),
        ("lr: 0.001", "checkpoint_marker: done", "checkpoint_marker: this is for your own `comm"),
        ("lr: 0.001", "checkpoint_pattern: a/*", "checkpoint_pattern: this is for your own `com"),
        ("lr: 0.001", "checkpoint_pattern: /a/*", "this is a path within {checkpoints}"),
        ("lr: 0.001", "checkpoint_pattern: a/../b", "this is a path within {checkpoints}"),
        ("lr: 0.001", "checkpoint_pattern: '{checkpoints}/a'", "write it from there"),
        ("lr: 0.001", "checkpoint_pattern: a**.pt", "** stands for whole folders"),
        ("lr: 0.001", "checkpoint_pattern: a/**", "must end in a checkpoint's own name"),
        ("lr: 0.001", "checkpoint_pattern: a.{pt,bin}", "braces have no meaning here"),
        ("lr: 0.001", "checkpoint_marker: a/done", "a file's name, without its folder"),
        ("  images:", "  resume:", "line 6: datasets.resume: {resume} has a meaning of its own"),
        ("output: out", "", "output: a job needs a folder for its results"),
        ("output: out", "output: data/images.zip/x", "lies inside the source of images"),
        ("output: out", "output: ${NOT_SET}", "line 11: output: the variable NOT_SET is not set"),
        ("  epochs", "\tepochs", "line 9: found character '\\t'"),
        (
            "data/images.zip",
            "s3://b/k\n    storage_options: {endpoint: x}",
            "line 8: datasets.images.storage_options.endpoint: unknown S3 option. "
            "Did you mean endpoint_url?",
        ),
    ],
)
def test_a_mistake_is_named_with_its_line(load, old, new, said):
    with pytest.raises(JobError) as caught:
        load(CLEAN.replace(old, new))
    assert said in str(caught.value)


def test_overrides(load):
    job = load(CLEAN, "train.epochs=3", "cluster.nodes=x:1", "train.lr=", "train.env={A: 'b, c'}")
    assert (job.train.epochs, job.train.lr, job.cluster.nodes) == (3, None, {"x": 1})
    assert job.train.env == {"A": "b, c"}
    with pytest.raises(JobError, match=r"--set train.epoch: .* Did you mean epochs\?"):
        load(CLEAN, "train.epoch=3")


def test_a_cluster_file_has_its_own_lines_and_its_own_folder(load, tmp_path):
    (tmp_path / "site").mkdir()
    cluster = tmp_path / "site/cluster.yaml"
    cluster.write_text("nodes: 2\nscratch: disk\n")
    job = load("cluster: site/cluster.yaml", "cluster.ranks_per_node=4", training=False)
    assert job.cluster.scratch == f"{tmp_path}/site/disk"
    assert job.cluster.ranks_by_node(1) == {"node1": 4, "node2": 4}
    cluster.write_text("nodes: 2\nscrach: disk\n")
    with pytest.raises(JobError, match=r"cluster.yaml, line 2: cluster.scrach: .* scratch\?"):
        load("cluster: site/cluster.yaml", training=False)


def test_paths_in_a_job_at_a_url_start_from_that_url(web):
    web.files["jobs/j.yaml"] = b"datasets: {d: ../data/x.tar}"
    job = load_job(f"{web.url}/jobs/j.yaml", training=False)
    assert (job.name, job.datasets["d"].source) == ("j", f"{web.url}/data/x.tar")


def test_an_alias_bomb_is_refused(load):
    levels = [f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]" for n in range(1, 12)]
    with pytest.raises(JobError, match="repeats too much"):
        load("\n".join(["k0: &k0 [x]", *levels]))


@given(st.lists(st.sampled_from([*":-[]{},&*!|>'\"#\n\t ?", "a", "<<", "\x00", "---", "é"])))
def test_any_text_is_read_or_refused(pieces):
    try:
        document = parse(decode("".join(pieces).encode()), "job.yaml", "/")
    except JobError as error:
        assert str(error).startswith("job.yaml")
    else:
        assert document.origin_of(("any", "key")).where.startswith("job.yaml, line")


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*/job.yaml")), ids=str)
def test_the_examples_are_valid(example):
    assert load_job(str(example), training=True).train
