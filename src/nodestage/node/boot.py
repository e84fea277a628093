"""The bundle's `__main__`: `python BUNDLE agent ...`, `trainer RECIPE`, `ssh ...` or the like.

It keeps to syntax that old Pythons can parse, so that they get a message and not a SyntaxError.
"""

import json
import os
import platform
import sys


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(
            sys.executable + " is Python " + platform.python_version() + ", and nodestage needs "
            "3.10 or later. Point `cluster.python` at one."
        )
    if sys.argv[1] == "trainer":
        # By name, so that the agent's imports provably stay clear of torch.
        __import__("nodestage.trainer.main", fromlist=["main"]).main(sys.argv[2])
        return
    if sys.argv[1] == "data":
        __import__("nodestage.trainer.survey", fromlist=["main"]).main(*sys.argv[2:])
        return
    if sys.argv[1] == "all-reduce":
        __import__("nodestage.node.checks.all_reduce_rank", fromlist=["main"]).main(*sys.argv[2:])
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
