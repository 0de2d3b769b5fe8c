apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: seedbank
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: seedbank}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: seedbank-etcd
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: seedbank-etcd}
