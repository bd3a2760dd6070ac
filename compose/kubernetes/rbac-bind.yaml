# What `--mode bind` needs on top of rbac-gate.yaml.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: lowtide-bind
rules:
  - apiGroups: [""]
    resources: [pods/binding, pods/eviction]
    verbs: [create]
  - apiGroups: [batch] # a Job's podFailurePolicy says whether its pods may be paused
    resources: [jobs]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: lowtide-bind
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: lowtide-bind}
subjects:
  - {kind: ServiceAccount, name: lowtide-executor, namespace: lowtide}
