apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: seedbank
spec:
  serviceName: seedbank-peers
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: seedbank}
  template:
    metadata:
      labels: {app.kubernetes.io/name: seedbank}
    spec:
      # The variables that Kubernetes makes of service names would share our prefix.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: seedbank
          image: seedbank
          env:
            - {name: SEEDBANK_LISTEN, value: "0.0.0.0:50051"}
            - {name: SEEDBANK_HEALTH_LISTEN, value: "0.0.0.0:50052"}
            - {name: SEEDBANK_METRICS_LISTEN, value: "0.0.0.0:9464"}
            - {name: SEEDBANK_TOKENS, value: /etc/seedbank/tokens/tokens.toml}
            - {name: SEEDBANK_TLS_CERT, value: /etc/seedbank/tls/tls.crt}
            - {name: SEEDBANK_TLS_KEY, value: /etc/seedbank/tls/tls.key}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 50052}
            - {name: metrics, containerPort: 9464}
          # The kubelet's gRPC probes speak no TLS, so health has a port of its own.
          # Nothing answers until the store has been verified, or etcd reached.
          startupProbe:
            grpc: {port: 50052, service: liveness}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            grpc: {port: 50052}
            periodSeconds: 2
            timeoutSeconds: 2
          # This one stays up without etcd's quorum, which a restart would not bring back.
          livenessProbe:
            grpc: {port: 50052, service: liveness}
            timeoutSeconds: 5
          # No memory limit: transfers alone may hold 4 GiB, and the rest depends on the runs.
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tokens, mountPath: /etc/seedbank/tokens, readOnly: true}
            - {name: tls, mountPath: /etc/seedbank/tls, readOnly: true}
      # The pod waits until you have made these two secrets. 288 is mode 0440.
      volumes:
        - name: tokens
          secret: {secretName: seedbank-tokens, defaultMode: 288}
        - name: tls
          secret: {secretName: seedbank-tls, defaultMode: 288}
---
apiVersion: v1
kind: Service
metadata:
  name: seedbank
spec:
  selector: {app.kubernetes.io/name: seedbank}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
# Gives each pod a DNS name. A server may own runs, and must be scraped, while it is not ready.
apiVersion: v1
kind: Service
metadata:
  name: seedbank-peers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: seedbank}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: metrics, port: 9464, targetPort: metrics}
