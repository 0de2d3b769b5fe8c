apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: seedbank-etcd
spec:
  replicas: 3
  serviceName: seedbank-etcd
  # No member is ready until a second one has started.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: seedbank-etcd}
  template:
    metadata:
      labels: {app.kubernetes.io/name: seedbank-etcd}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      # Two members on one node would take the quorum down with it.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: seedbank-etcd}
      containers:
        - name: etcd
          image: etcd
          command: [etcd]
          env:
            - name: ETCD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - {name: ETCD_DATA_DIR, value: /data/etcd}
            - {name: ETCD_LISTEN_CLIENT_URLS, value: "http://0.0.0.0:2379"}
            - {name: ETCD_LISTEN_PEER_URLS, value: "http://0.0.0.0:2380"}
            - {name: ETCD_LISTEN_METRICS_URLS, value: "http://0.0.0.0:2381"}
            - name: ETCD_ADVERTISE_CLIENT_URLS
              value: http://$(ETCD_NAME).seedbank-etcd:2379
            - name: ETCD_INITIAL_ADVERTISE_PEER_URLS
              value: http://$(ETCD_NAME).seedbank-etcd:2380
            - name: ETCD_INITIAL_CLUSTER
              value: "seedbank-etcd-0=http://seedbank-etcd-0.seedbank-etcd:2380,\
                seedbank-etcd-1=http://seedbank-etcd-1.seedbank-etcd:2380,\
                seedbank-etcd-2=http://seedbank-etcd-2.seedbank-etcd:2380"
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: metrics, containerPort: 2381}
          readinessProbe:
            httpGet: {port: metrics, path: /health}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      # Every change waits for a sync, so choose a storage class that syncs quickly.
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: seedbank-etcd
spec:
  clusterIP: None
  # The members must find each other before any of them is ready.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: seedbank-etcd}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
    - {name: metrics, port: 2381}
---
# This etcd has neither TLS nor a login. Without this policy, any pod could change any run.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: seedbank-etcd
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: seedbank-etcd}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 2379}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: seedbank}
    - ports: [{port: 2379}, {port: 2380}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: seedbank-etcd}
    - ports: [{port: 2381}]
