# What `single` and `cluster` share. It has no store, so apply one of those.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [seedbank.yaml]
