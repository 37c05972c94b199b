name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # Runs everywhere. A hosted runner is no production host, so its report is NO_GO, and that is green.
  units:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0 # compat runs the released commit
      - uses: mamba-org/setup-micromamba@v2
      - run: ./dev test -s lint workflow native tests compat typescript mcp packaging other_user

  # The battery on the runner and in the QEMU lab. Red when a probe escapes.
  reports:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: ./dev test -s battery deb lab knockout report
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: reports
          path: |
            reports/out/
            dist/*.whl
          if-no-files-found: error

  # Only this job can say GO for a real host. The runner is one that docs/deploy.md has set up, takes no production
  # traffic, and has sudo. A pull request can edit this file, so it is the runner's group that keeps one out, and not
  # the condition below. docs/cutover.md says how to set the group up.
  host:
    if: vars.SANDBOX_ELIGIBLE_RUNNER == 'true' && github.ref == 'refs/heads/main'
    needs: [units, reports]
    runs-on:
      group: sandbox-eligible
      labels: [self-hosted, linux, sandbox-eligible]
    concurrency: sandbox-eligible
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          name: reports
          path: built
      - name: Install this build and qualify it, by the commands of docs/deploy.md
        run: |
          PYTHONPATH=probes python3 -m hw_probes.lab.manual docs/deploy.md steps
          sudo rm -rf /var/lib/humanwork-cutover
          sed -i "s|^RELEASE=.*|RELEASE=/opt/humanwork-sandbox/$GITHUB_SHA-$GITHUB_RUN_ATTEMPT|" steps/install-from-a-wheel.sh
          sudo env WHEEL="$(realpath built/dist/*.whl)" sh -ec '. steps/install-from-a-wheel.sh; . steps/qualify.sh'
      - name: Fail on any blocker but the cosign
        run: |
          cutover=/opt/humanwork-sandbox/current/bin/hw-cutover
          "$cutover" check /var/lib/humanwork-cutover/report.dsse.json --json --trusted-key "$(sudo "$cutover" key)" \
            >summary.json || [ $? = 1 ]
          python3 - >>"$GITHUB_STEP_SUMMARY" <<'END'
          import json, sys
          summary = json.load(open("summary.json"))
          print("Cutover:", summary["verdict"], ", ".join(summary["blockers"]))
          sys.exit(summary["blockers"] not in ([], ["adr_cosign_pending"]))
          END
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: host-report
          path: /var/lib/humanwork-cutover/
