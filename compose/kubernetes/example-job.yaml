# Lowtide defers this pod to the lowest-carbon time that meets its deadline. kube-scheduler then places it.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    metadata:
      annotations:
        lowtide/deadline: 6h
        lowtide/runtime: 30m
    spec:
      schedulingGates: [{name: lowtide/hold}] # or, for Lowtide to choose the node too: `schedulerName: lowtide`
      restartPolicy: Never
      containers:
        - name: train
          image: busybox:1.37
          command: [sleep, "1800"]
          resources:
            requests: {cpu: "1", memory: 256Mi}
