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
  # A run that comes due while the last is still at work is cancelled, so that none pile up.
  alone: &alone
    limit: 1
    collision_strategy: CANCEL_NEW

deployments:
  - name: train
    entrypoint: nodestage.flows.training:train
    work_pool: *pool
    triggers:
      - name: train when the data is ready
        expect: [nodestage.data.ready]
        match:
          nodestage.then-train: "true"
        for_each: [prefect.resource.id]
        parameters:
          job: "{{ event.payload.job }}"

  - name: prestage
    entrypoint: nodestage.flows.prestaging:prestage
    work_pool: *pool
    concurrency_limit: *alone
    parameters:
      job: "{{ $NODESTAGE_JOB }}"
    schedules:
      - cron: "0 2 * * *"
        slug: nightly

  - name: sweep
    entrypoint: nodestage.flows.sweeping:sweep
    work_pool: *pool
    concurrency_limit: *alone
    parameters:
      job: "{{ $NODESTAGE_JOB }}"
    schedules:
      - cron: "30 * * * *"
        slug: hourly
