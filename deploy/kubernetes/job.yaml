# One run of a box, under the `restricted` Pod Security Standard. See docs/deployment.md.
# It needs an image, a collector, and a Secret named `box` with the keys `api-token` and `otlp-token`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: box
data:
  box.toml: |
    name = "job"
    policy = "policy.dw"
    # Below the volume's top, which root owns: box_dir must be the user's own.
    box_dir = "/var/lib/box/job"

    [agent]
    # Put your agent's command here.
    command = ["sh", "-c", "echo hello > result.txt && cat result.txt"]
    workspace = "/workspace"

    [agent.filesystem]
    read = ["/workspace"]
    write = ["/workspace"]

    [labels]
    customer = ["customer-data/**"]

    [network]
    allow = ["api.example.com"]

    # The agent's API_TOKEN holds a placeholder.
    [egress.api]
    destinations = ["api.example.com"]
    secret.ref = "env://API_TOKEN"

    [limits]
    time = "1h"

    [telemetry.collector]
    kind = "otlp"
    destination = "https://collector.example.com:4318"
    secret.ref = "env://OTLP_TOKEN"
  policy.dw: |
    @id("programs")
    permit (principal, action == Box::Action::"shell:spawn", resource);

    @id("no_egress_after_customer_data")
    @description("Customer data was read in this box, so nothing may be sent.")
    forbid (principal, action in [Box::Action::"net:connect", Box::Action::"http:request"], resource)
    when temporal { formerly within 24h Box::Action::"fs:read"::response{ input.labels.customer: true, input.operation: Box::FsReadOperation::"read_content" } };
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: box
spec:
  # A history has one supervisor, so one pod at a time.
  accessModes: [ReadWriteOncePod]
  resources:
    requests:
      storage: 5Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: box
spec:
  # An agent's work is seldom safe to repeat.
  backoffLimit: 0
  # Later than limits.time, so that the box ends the run and records why.
  activeDeadlineSeconds: 4200
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise each mount would change the modes of the box's private files.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: box
          image: registry.example.com/box:0.1.0
          args: [run, --config, /config/box.toml]
          workingDir: /workspace
          env:
            - name: API_TOKEN
              valueFrom:
                secretKeyRef: { name: box, key: api-token }
            - name: OTLP_TOKEN
              valueFrom:
                secretKeyRef: { name: box, key: otlp-token }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 4Gi }
          volumeMounts:
            # Not /etc/box, whose files are a layer that applies to every box.
            - { name: config, mountPath: /config, readOnly: true }
            - { name: state, mountPath: /var/lib/box }
            - { name: workspace, mountPath: /workspace }
            - { name: home, mountPath: /home/box }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: config
          configMap: { name: box }
        - name: state
          persistentVolumeClaim: { claimName: box }
        - name: workspace
          emptyDir: {}
        - name: home
          emptyDir: {}
        - name: tmp
          emptyDir: {}
