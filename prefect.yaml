# prefect work-pool create nodestage --type process
# NODESTAGE_JOB=/absolute/path/job.yaml prefect deploy --all
#
# NODESTAGE_JOB is the job that the schedules work on. Without it they do nothing.
name: nodestage

# Nothing is pulled: the worker has nodestage installed, and a job ships its own code.
pull: []

definitions:
  pool: &pool
    name: nodestage

deployments:
  - name: train
    entrypoint: nodestage.flows.training:train
    work_pool: *pool

  - name: prestage
    entrypoint: nodestage.flows.prestaging:prestage
    work_pool: *pool
    parameters:
      job: "{{ $NODESTAGE_JOB }}"
    schedules:
      - cron: "0 2 * * *"
        slug: nightly

  - name: sweep
    entrypoint: nodestage.flows.sweeping:sweep
    work_pool: *pool
    parameters:
      job: "{{ $NODESTAGE_JOB }}"
    schedules:
      - cron: "30 * * * *"
        slug: hourly
