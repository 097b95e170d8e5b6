root: README
subtrees:
  - caption: Start here
    entries:
      - file: docs/tutorial
      - file: notebooks/README
        entries:
          - glob: notebooks/[0-9]*
  - caption: How to
    entries:
      - file: docs/tasks/describe_a_cluster
      - file: docs/tasks/price_a_network
      - file: docs/tasks/choose_a_network
      - file: docs/tasks/time_collectives
      - file: docs/tasks/plan_training
      - file: docs/tasks/analyse_your_job
      - file: docs/tasks/serve_a_model
      - file: docs/tasks/study_failures
      - file: docs/tasks/share_a_cluster
      - file: docs/tasks/check_nccl_runs
      - file: docs/tasks/check_your_wiring
      - file: docs/tasks/mix_vendors
      - file: docs/tasks/run_a_sweep
  - caption: How right, and how fast
    entries:
      - file: docs/accuracy
      - file: docs/speed
      - file: data/README
  - caption: How it works
    entries:
      - file: docs/methods/network
      - file: docs/methods/engine
      - file: docs/methods/collectives
      - file: docs/methods/synthesis
      - file: docs/methods/mixed
      - file: docs/methods/training
      - file: docs/methods/serving
      - file: docs/methods/failures
      - file: docs/methods/tenants
      - file: docs/methods/advisor
      - file: docs/methods/diagnosis
  - caption: Reference
    entries:
      - file: docs/reference/api
      - file: docs/reference/commands
      - file: docs/reference/files
      - file: docs/reference/jobs
      - file: docs/reference/traces
      - file: docs/reference/operators
      - file: docs/reference/msccl
      - file: docs/reference/limits
      - file: docs/reference/glossary
      - file: CHANGELOG
  - caption: Contributing
    entries:
      - file: CONTRIBUTING
      - file: docs/architecture
