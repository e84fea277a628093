import pytest

from nodestage.errors import NodestageError
from nodestage.flows import prestage
from nodestage.protocol.steps import Clean, EvictCache, ListCache, Stage, Sweep
from support import write_tree


def test_a_pinned_dataset_outlasts_pressure_and_new_versions_until_it_is_evicted(project, api):
    def cached():
        return [(e.source[-3:], e.pinned) for e in project.step(ListCache()).entries]

    one, two = (write_tree(project.folder / n, {"f": n * 200_000}) for n in ("one", "two"))
    project.set(cluster={"cache_limit": "1MB"}).dataset(one, pin=True)
    prestage(str(project.file))
    write_tree(one, {"f": "new" * 200_000})
    project.dataset(one, keep=False).dataset(two, "other")
    with project.agents() as agents:
        agents.ask("a", Stage("data"))
        agents.ask("a", Clean(drop=True))
    with pytest.raises(NodestageError, match="pins keep"):
        project.stage("other")
    project.set(cluster={"cache_limit": "1kB"})
    assert project.step(Sweep()).evicted == [] and cached() == [("one", True)]
    project.set(cluster={"cache_limit": "1MB"}).step(EvictCache(["data"]))
    project.stage()
    assert cached() == [("one", False)]
