"""The bundle's `__main__`: `python BUNDLE agent ...`, `trainer RECIPE`, `ssh ...` or the like.

It keeps to syntax that old Pythons can parse, so that they get a message and not a SyntaxError.
"""

import gc
import importlib.util
import json
import os
import platform
import sys

# By name, so that the agent's imports provably stay clear of torch.
_NEED_TORCH = {
    "trainer": "nodestage.trainer.main",
    "data": "nodestage.trainer.survey",
    "all-reduce": "nodestage.node.checks.all_reduce_rank",
}


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(
            sys.executable + " is Python " + platform.python_version() + ", and nodestage needs "
            "3.10 or later. Point `cluster.python` at one."
        )
    if not importlib.util.find_spec("_ssl"):
        sys.exit(
            sys.executable + " was built without the ssl module, which nodestage needs. "
            "Point `cluster.python` at another Python."
        )
    gc.set_threshold(50_000)  # most objects here last: modules, and the lists of a dataset's files
    if sys.argv[1] in _NEED_TORCH:
        importlib.import_module(_NEED_TORCH[sys.argv[1]]).main(*sys.argv[2:])
        return
    if sys.argv[1] == "ssh":
        from nodestage.node.ranks.remote_shell import main as run_ssh

        sys.exit(run_ssh(sys.argv[2], sys.argv[3:]))
    bundle = os.path.dirname(os.path.abspath(__file__))
    with open(os.path.join(bundle, "native", "built-for.json")) as file:
        built_for = json.load(file)
    if built_for["machine"] == platform.machine() and (
        built_for["oldest"] <= list(sys.version_info[:2]) <= built_for["newest"]
    ):
        sys.path.insert(1, os.path.join(bundle, "native"))
    sys.path.insert(1, os.path.join(bundle, "first"))
    # Last, because a node's own fsspec drivers are pinned to the node's own fsspec.
    sys.path.append(os.path.join(bundle, "pure"))
    from nodestage.node.agent import main as run_agent

    run_agent(*sys.argv[2:])


if __name__ == "__main__":
    main()
