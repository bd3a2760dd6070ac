# What `--mode gate` needs on top of rbac-observe.yaml. With these rules it still cannot bind, evict or delete a pod.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: lowtide-gate
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [scheduling.x-k8s.io, scheduling.volcano.sh]
    resources: [podgroups]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: lowtide-gate
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: lowtide-gate}
subjects:
  - {kind: ServiceAccount, name: lowtide-executor, namespace: lowtide}
