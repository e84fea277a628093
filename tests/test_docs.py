import ast
import re
import runpy

import pytest

from nodestage.spec import load_job
from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/**/README.md")]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def test_the_reference_matches_the_models():
    maker = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert maker["PAGE"].read_text() == maker["rewritten"](), "run docs/make_reference.py"


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@each_page
def test_links_lead_somewhere_and_jobs_are_valid(page, tmp_path):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / (target or page.name)
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"
    for block in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL):
        (tmp_path / "job.yaml").write_text(block)
        assert load_job(str(tmp_path / "job.yaml"), training="output:" in block).name


@pytest.mark.parametrize(
    "cluster", sorted(ROOT.glob("deployments/clusters/*")), ids=lambda p: p.stem
)
def test_every_example_is_valid_on_every_cluster_file(cluster):
    for job in ROOT.glob("examples/*/job.yaml"):
        assert load_job(str(job), [f"cluster={cluster}"], training=True).cluster.nodes


def source_strings():
    """The text of the package's string literals and f-strings, without docstrings."""
    for folder in ("src", "flows", "tasks", "trainer"):
        for file in (ROOT / folder).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(file.read_bytes())))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            for node in nodes:
                if isinstance(node, ast.Constant) and node not in docstrings:
                    yield str(node.value)


def test_the_messages_in_troubleshooting_are_in_the_source():
    page = (ROOT / "docs/troubleshooting.md").read_text()
    cells = re.findall(r"(?m)^\| (?!Message )(.*?) \|", page)
    quoted = [re.findall(r"`(.*?)`", cell) for cell in cells]
    assert quoted and all(quoted), "each row begins with a message"
    source = "\n".join(source_strings())
    parts = [part.strip() for row in quoted for message in row for part in message.split("…")]
    assert [part for part in parts if part not in source] == []
