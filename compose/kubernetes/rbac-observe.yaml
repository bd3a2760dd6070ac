# All that `lowtide kubernetes --mode observe` needs. With these rules alone it can change nothing.
apiVersion: v1
kind: Namespace
metadata:
  name: lowtide
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: lowtide-executor
  namespace: lowtide
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: lowtide-observe
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io] # devices that DRA serves
    resources: [deviceclasses, resourceslices, resourceclaims]
    verbs: [list, watch]
  - apiGroups: [""] # its uid identifies the cluster
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: lowtide-observe
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: lowtide-observe}
subjects:
  - {kind: ServiceAccount, name: lowtide-executor, namespace: lowtide}
