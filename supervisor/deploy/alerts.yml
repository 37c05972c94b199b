# Prometheus rules for workers that are scraped as the job hw-worker. docs/operations.md says what to do about each.
groups:
  - name: humanwork-sandbox
    rules:
      # /metrics answers 503 while the supervisor is down, so this covers both daemons.
      - alert: SandboxWorkerDown
        expr: up{job="hw-worker"} == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} or its supervisor does not answer."

      - alert: SandboxNoWorkerReady
        expr: absent(hw_ready == 1)
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "No worker takes operations."

      # A worker that is being qualified is ready in spite of a blocker, and raises only SandboxNotGo.
      - alert: SandboxBlocked
        expr: hw_blocker == 1 and on (job, instance) hw_ready == 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} is blocked by {{ $labels.name }}."

      # Each run that closes may make the worker ready for a moment, so SandboxBlocked can miss this.
      - alert: SandboxDiskFull
        expr: max_over_time(hw_blocker{name="disk_full"}[10m]) == 1
        labels: {severity: page}
        annotations:
          summary: "The disk of {{ $labels.instance }} is full, or was in the last 10 minutes."

      - alert: SandboxNotGo
        expr: hw_cutover_go == 0 and on (job, instance) hw_ready == 1
        for: 1h
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} takes operations, and is NO_GO for production."

      - alert: SandboxCleanupStuck
        expr: hw_cleanups_pending > 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} cannot remove what an operation held."

      - alert: SandboxCleanupsFailing
        expr: increase(hw_cleanup_failures_total[1h]) >= 3
        labels: {severity: ticket}
        annotations:
          summary: "Cleanups keep failing on {{ $labels.instance }}."

      # The host's own failures. What a program does, or a limit does to it, is no incident.
      - alert: SandboxHostFailures
        expr: |
          sum by (job, instance) (rate(hw_operations_total{
            reason=~"launch_failed|seccomp_failed|landlock_failed|sandbox_died|proxy_died|host_disk_full|host_out_of_memory|internal_error"
          }[10m])) / sum by (job, instance) (rate(hw_operations_total[10m])) > 0.01
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "The host fails more than 1% of the operations on {{ $labels.instance }}."

      - alert: SandboxRunsLost
        expr: sum(increase(hw_operations_total{reason="run_store_lost"}[15m])) > 10
        labels: {severity: ticket}
        annotations:
          summary: "Runs are losing their files."

      - alert: SandboxStoreDamaged
        expr: increase(hw_operations_total{reason=~"run_store_damaged|input_damaged"}[15m]) > 0
        labels: {severity: ticket}
        annotations:
          summary: "A stored file on {{ $labels.instance }} is missing, or no longer has its hash."

      # The calls that are left out are those that ordinary programs try, and do without.
      - alert: SandboxCallsRefused
        expr: increase(hw_denials_total{syscall!~"io_uring_setup"}[15m]) > 0
        labels: {severity: ticket}
        annotations:
          summary: "A program on {{ $labels.instance }} was refused {{ $labels.syscall }}."

      - alert: SandboxOverloaded
        expr: rate(hw_refusals_total{code="429"}[5m]) > 0.1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} keeps answering 429."

      - alert: SandboxQueueSlow
        expr: histogram_quantile(0.9, rate(hw_step_seconds_bucket{step="queue"}[5m])) > 1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "A tenth of the operations on {{ $labels.instance }} wait for more than a second."

      - alert: SandboxStoresFilling
        expr: hw_stores_bytes / hw_stores_capacity_bytes > 0.85
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "The runs' files fill 85% of their room on {{ $labels.instance }}."

      - alert: SandboxReloadRefused
        expr: increase(hw_reloads_total{outcome="refused"}[15m]) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} refused a new manifest, and would not start with it."

      - alert: SandboxSupervisorRestarting
        expr: changes(process_start_time_seconds{job="hw-worker"}[30m]) >= 3
        labels: {severity: page}
        annotations:
          summary: "The supervisor on {{ $labels.instance }} keeps restarting."
