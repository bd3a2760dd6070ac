# Secrets are LOWTIDE_* variables in the Secret `lowtide`, which needs at least LOWTIDE_WORKER_TOKEN.
apiVersion: v1
kind: ConfigMap
metadata:
  name: lowtide
  namespace: lowtide
data:
  lowtide.toml: |
    [kafka]
    broker = "kafka.kafka.svc:9092"
