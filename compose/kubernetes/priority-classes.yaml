# A pod with one of these classes gets that tier. Any other is silver, unless `--tier` maps its class.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: lowtide-gold
value: 1000
description: Lowtide may evict other jobs for it, and never evicts it.
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: lowtide-bronze
value: -5 # above -10, where the cluster autoscaler begins to treat pods as expendable
preemptionPolicy: Never
description: Runs on nodes that are forecast to have headroom, and is evicted first.
