"""Planning a job and directing its agents from the flow's machine. It does not use Prefect."""
