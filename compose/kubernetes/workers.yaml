apiVersion: apps/v1
kind: Deployment
metadata:
  name: lowtide-worker
  namespace: lowtide
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: lowtide-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: lowtide-worker}
    spec:
      automountServiceAccountToken: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: lowtide-worker}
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
        - name: worker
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
          args: [serve, --config=/etc/lowtide/lowtide.toml, "--bind=$(POD_IP)"]
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: http, containerPort: 6066}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          startupProbe: # a first start compiles the numba kernels
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 12
---
apiVersion: v1
kind: Service
metadata:
  name: lowtide-worker
  namespace: lowtide
spec:
  selector: {app.kubernetes.io/name: lowtide-worker}
  ports:
    - {name: http, port: 6066, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lowtide-worker
  namespace: lowtide
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: lowtide-worker}
