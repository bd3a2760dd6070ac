apiVersion: apps/v1
kind: Deployment
metadata:
  name: lowtide-executor
  namespace: lowtide
spec:
  replicas: 1 # one for each cluster. Running pods are unaffected while it is down
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: lowtide-executor}
  template:
    metadata:
      labels: {app.kubernetes.io/name: lowtide-executor}
    spec:
      serviceAccountName: lowtide-executor
      enableServiceLinks: false # a Service's variables, such as LOWTIDE_WORKER_PORT, would be read as settings
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: settings, configMap: {name: lowtide}}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
      containers:
        - name: executor
          image: lowtide:local
          envFrom:
            - secretRef: {name: lowtide}
          volumeMounts:
            - {name: settings, mountPath: /etc/lowtide, readOnly: true}
            - {name: home, mountPath: /home/lowtide}
            - {name: tmp, mountPath: /tmp}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args: [kubernetes, --config=/etc/lowtide/lowtide.toml, --mode=bind]
          env: # as variables, so that `lowtide kubernetes release` in this pod has them too
            - {name: LOWTIDE_REGION_MAP, value: eu-central-1=DE eu-west-2=GB}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
