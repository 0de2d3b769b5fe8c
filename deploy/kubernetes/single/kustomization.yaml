apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: seedbank
resources: [../base, budget.yaml]
patches:
  - path: seedbank.yaml
images:
  # Build it from deploy/Dockerfile, push it, and put its full name in newName.
  - {name: seedbank, newName: seedbank, newTag: 0.3.0}
