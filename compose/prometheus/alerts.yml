# These expect the workers to be scraped as job="lowtide".
groups:
  - name: lowtide
    rules:
      - alert: LowtideNotScheduling
        expr: absent(lowtide_shards > 0)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No worker owns a shard, so no job can start.
          description: Running jobs are unaffected. Check the workers and Kafka. `lowtide kubernetes release` releases pending pods.

      - alert: LowtideWorkerDown
        expr: up{job="lowtide"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.instance }} does not respond.
          description: The other workers take its shards over. Check its logs, and the token that Prometheus sends.

      - alert: LowtideDegraded
        expr: max by (pool, mode) (lowtide_degraded) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Lowtide runs in the degraded mode {{ $labels.mode }}.
          description: The workers' logs and the decisions' reasons give the cause.

      - alert: LowtidePartKeepsFailing
        expr: sum by (instance, part) (increase(lowtide_restarts_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: Component {{ $labels.part }} of worker {{ $labels.instance }} is restarting repeatedly.
          description: Its log has the error. The usual cause is a broker that refuses a write.

      - alert: LowtideFallingBehind
        expr: >-
          sum by (intake) (lowtide_input_lag_records) > 10000
          and sum by (intake) (deriv(lowtide_input_lag_records[10m])) >= 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The backlog of {{ $labels.intake }} records is not shrinking.
          description: It is safe in Kafka until the topic's retention ends. Add a worker.

      - alert: LowtideSlowRounds
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(lowtide_round_seconds_bucket[10m]))) > 2.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Scheduling rounds on {{ $labels.instance }} take seconds.
          description: Give the worker more CPU, or split its largest pool.

      - alert: LowtideRejectsInput
        expr: sum by (topic) (rate(lowtide_rejected_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Records on {{ $labels.topic }} keep being rejected.
          description: The rejected topic holds each one, with the cause.

      - alert: LowtideMetricsStopped
        expr: sum(rate(lowtide_samples_total[10m])) == 0 and sum(rate(lowtide_samples_total[6h])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No load samples are arriving, so jobs are placed by their requests alone.
          description: Run `lowtide sources` to see which source is stale.

      - alert: LowtideNeedsNodes
        expr: max by (pool, region) (lowtide_scale_nodes) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Pool {{ $labels.pool }} has requested more nodes in {{ $labels.region }} for an hour.
          description: Add them, or check the autoscaler that follows lowtide_wanted_nodes.
