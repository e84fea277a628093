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
