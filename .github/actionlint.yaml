self-hosted-runner:
  labels: [sandbox-eligible]
