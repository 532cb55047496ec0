# For teams that deploy with `prefect deploy` and keep their code in git. `sweepfleet deploy` needs no such file.
# Put it at the top of the repository, and run `prefect deploy --all`.

# Each run clones the repository, and finds sweepfleet.toml there. The store that it names must be a URL or an
# absolute path, since the clone is thrown away afterwards.
pull:
  - prefect.deployments.steps.git_clone:
      repository: https://github.com/YOUR_TEAM/YOUR_MODELS.git
      branch: main

deployments:
  - name: demand
    # With dots alone, this is the flow that is installed with sweepfleet.
    entrypoint: sweepfleet.flows.deployed.run_fleet
    # Set no concurrency_limit here: it would hold back backfills, and crash a run if the server restarts.
    schedules:
      - cron: "0 2 * * *"
        timezone: Europe/Paris
    work_pool:
      name: fleets
      job_variables:
        env:
          # The fleet's file in the repository: demand.py, or demand.py:name.
          SWEEPFLEET_FLEET: demand.py
