# One worker on each dedicated node. docs/operations.md says how to prepare a node.
apiVersion: v1
kind: Namespace
metadata:
  name: humanwork-sandbox
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: hw-sandbox
  namespace: humanwork-sandbox
# Every key becomes a file in /etc/humanwork-sandbox. Add adr-022.cosign and allowed_signers, and your manifest.
data:
  config.toml: |
    configVersion = 1
    socket = "/run/humanwork-sandbox/supervisor.sock"

    [supervisor]
    mode = "production"
    root = "/var/lib/humanwork-sandbox"
    cgroupRoot = "/run/humanwork-sandbox/cgroup"
    bwrapPath = "/usr/bin/bwrap"
    # The supervisor cannot see its container's limit, so keep this below it.
    memoryCapacityBytes = 25_769_803_776
    drainSeconds = 30

    [worker]
    user = "8787"
    host = "0.0.0.0"
    port = 8787
    tokenFile = "/secrets/tokens"
    tlsCertificate = "/secrets/tls.crt"
    tlsKey = "/secrets/tls.key"
    # With TLS each takes 270 KiB of the worker's memory.
    maxConnections = 1024
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hw-sandbox
  namespace: humanwork-sandbox
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: hw-sandbox}
  updateStrategy:
    type: RollingUpdate
    # A sandbox root has one supervisor at a time.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  minReadySeconds: 10
  template:
    metadata:
      labels: {app.kubernetes.io/name: hw-sandbox}
    spec:
      nodeSelector: {humanwork-sandbox: dedicated}
      tolerations:
        - {key: humanwork-sandbox, operator: Equal, value: dedicated, effect: NoSchedule}
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pod's pause process then reaps what a killed sandbox orphans.
      shareProcessNamespace: true
      # Above drainSeconds.
      terminationGracePeriodSeconds: 60

      initContainers:
        # Until this passes, neither daemon starts.
        - name: smoke
          image: &image humanwork-sandbox:0.2.0
          command: [hw-node, smoke, /config]
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: &privileged {privileged: true, runAsUser: 0, runAsGroup: 0}
          resources: &resources
            requests: {cpu: "4", memory: 26Gi}
            limits: {memory: 26Gi}
          volumeMounts: &mounts
            - {name: config, mountPath: /config, readOnly: true}
            - {name: run, mountPath: /run/humanwork-sandbox}
            - {name: root, mountPath: /var/lib/humanwork-sandbox}

      containers:
        # The container is packaging. The boundary is the sandbox that the supervisor builds inside it.
        - name: supervisor
          image: *image
          command: [hw-node, serve, /config]
          securityContext: *privileged
          resources: *resources
          volumeMounts: *mounts

        - name: worker
          image: *image
          command: [hw-worker, serve, --config, /config/config.toml]
          securityContext:
            runAsNonRoot: true
            runAsUser: 8787
            runAsGroup: 8787
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 1Gi}
          ports:
            # A run's files stay with the node, so HAProxy lists nodes. A Service would scatter a run's operations.
            - {name: https, containerPort: 8787, hostPort: 8787}
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /health}
            periodSeconds: 5
            timeoutSeconds: 6
          # A blocker is no reason to restart, so this does not ask /health.
          startupProbe:
            tcpSocket: {port: https}
            periodSeconds: 5
            failureThreshold: 60
          livenessProbe:
            tcpSocket: {port: https}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: run, mountPath: /run/humanwork-sandbox, readOnly: true}
            - {name: secrets, mountPath: /secrets, readOnly: true}

      volumes:
        - {name: config, configMap: {name: hw-sandbox}}
        - {name: run, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
        - {name: root, hostPath: {path: /var/lib/humanwork-sandbox, type: Directory}}
        # The worker warns that every user may read the tokens. Only its own container mounts them, and it has one user.
        - {name: secrets, secret: {secretName: hw-sandbox}}
