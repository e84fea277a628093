"""The `cluster` block as it applies to one Slurm job. Pure."""

from __future__ import annotations

import math

from nodestage.clusters.base import AllocationRequest
from nodestage.spec.cluster import Cluster

# The keys of the `cluster` block that are options of sbatch by the same name.
SBATCH_KEYS = ("partition", "account", "qos", "constraint")
_LETTERS = {"partition": "p", "account": "A", "qos": "q", "constraint": "C", "time": "t"}
UPKEEP_REMEDY = (
    "This job does not train, so it asks for no GPU unless told to. Give it a partition, a QOS, "
    "a time or GPUs of its own under `cluster.upkeep`."
)


def is_upkeep(request: AllocationRequest) -> bool:
    return request.job.training is None


def settings_for(spec: Cluster, upkeep: bool) -> Cluster:
    """For a job that does not train, put the keys of `cluster.upkeep` in place of training's."""
    own = spec.upkeep.model_dump(include={*SBATCH_KEYS, "time", "sbatch_args"}, exclude_none=True)
    if "sbatch_args" not in own:  # training's are written last, and would win
        values = own | ({"time": math.ceil(own["time"] / 60)} if "time" in own else {})
        again = [f"--{k}={v}" for k, v in values.items() if option_of(spec, k, _LETTERS[k])]
        own["sbatch_args"] = [*spec.sbatch_args, *again]
    return spec.model_copy(update=own) if upkeep else spec


def option_of(spec: Cluster, name: str, letter: str) -> str | None:
    """Return the value that `sbatch_args` gives an option, in any of the ways to write it."""
    found = None
    for word, following in zip(spec.sbatch_args, [*spec.sbatch_args[1:], ""], strict=False):
        option, equals, value = word.partition("=")
        if option in (f"--{name}", f"--{name[:-1]}"):  # many write --cluster for --clusters
            found = value if equals else following
        elif word.startswith(f"-{letter}"):
            found = word[2:] or following
    return found
