"""Try several learning rates side by side on one staged copy, and compare them in a table.

python examples/trials/search.py
"""

import math
from pathlib import Path
from typing import Any

from prefect import flow, task
from prefect.artifacts import create_table_artifact

from nodestage import NodestageError
from nodestage.flows import prestage, train


@task(task_run_name="lr {lr}")
def trial(job: str, lr: float) -> dict[str, Any]:
    try:
        result = train(job, params={"lr": lr})
    except NodestageError as error:  # the other trials still count
        return {"lr": lr, "loss": None, "result": str(error).splitlines()[-1]}
    return {"lr": lr, "loss": result["metrics"].get("loss"), "result": result["checkpoint"]}


@flow
def search(job: str, rates: list[float]) -> list[dict[str, Any]]:
    prestage(job)
    rows = trial.map(job, rates).result()
    rows.sort(key=lambda row: math.inf if row["loss"] is None else row["loss"])
    create_table_artifact(rows, key="trials", description="The trials, with the best first")
    return rows


if __name__ == "__main__":
    for row in search(str(Path(__file__).absolute().with_name("job.yaml")), [0.001, 0.01, 0.1]):
        print(*row.values(), sep="\t")
