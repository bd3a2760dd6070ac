apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rbac-observe.yaml
  - rbac-gate.yaml
  - rbac-bind.yaml # omit this and pass `--mode=gate` to the executor, so that only kube-scheduler binds pods
  - priority-classes.yaml
  - settings.yaml
  - workers.yaml
  - executor.yaml
images:
  - name: lowtide
    newName: lowtide # where you pushed the image
    newTag: local
