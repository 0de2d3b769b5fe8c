apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: seedbank
spec:
  # Never more: each would have a store of its own, and hand out the same offsets.
  replicas: 1
  template:
    spec:
      containers:
        - name: seedbank
          args: [serve, --data-dir=/data/seedbank-data]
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
