"""Prefect blocks that keep a job or a cluster on the server, where the UI can edit them.

Every Prefect process imports this module, so it imports nothing else of ours.
"""

from prefect.blocks.core import Block
from pydantic import Field

__all__ = ["NodestageCluster", "NodestageJob"]


class NodestageJob(Block):
    """A job file. To run it, give `prefect.blocks.nodestage-job.NAME` as the job."""

    _block_type_name = "nodestage job"
    _block_type_slug = "nodestage-job"

    text: str = Field(
        description="The job, in YAML. Refer to secrets as ${VAR} or by their blocks."
    )
    folder: str = Field(
        description="The absolute path, or the URL, that relative paths start from."
    )


class NodestageCluster(Block):
    """A job's `cluster` keys. In a job, write `cluster: prefect.blocks.nodestage-cluster.NAME`."""

    _block_type_name = "nodestage cluster"
    _block_type_slug = "nodestage-cluster"

    text: str = Field(description="The keys, in YAML. Relative paths start from the job's folder.")
