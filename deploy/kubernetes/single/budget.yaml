# Moving the volume can outlast the 60 seconds for which workers retry. So a drain of the node waits
# until someone deletes the pod.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: seedbank
spec:
  maxUnavailable: 0
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: seedbank}
