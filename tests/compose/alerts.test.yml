# For `promtool test rules`.
rule_files: [../../compose/prometheus/alerts.yml]
tests:
  - name: a healthy pair of workers raises nothing, though one owns no shard and a backlog is draining
    interval: 1m
    input_series:
      - {series: 'up{job="lowtide",instance="a"}', values: 1x90}
      - {series: 'lowtide_shards{instance="a"}', values: 8x90}
      - {series: 'lowtide_shards{instance="b"}', values: 0x90}
      - {series: 'lowtide_degraded{pool="p",mode="grid"}', values: 0x70 1x4 0x14}
      - {series: 'lowtide_restarts_total{instance="a",part="policy"}', values: 0x70 1x19}
      - {series: 'lowtide_input_lag_records{intake="metrics"}', values: 900000-1000x90}
      - {series: 'lowtide_round_seconds_bucket{instance="a",le="1"}', values: 0+60x90}
      - {series: 'lowtide_round_seconds_bucket{instance="a",le="+Inf"}', values: 0+60x90}
      - {series: 'lowtide_rejected_total{topic="t"}', values: 0x70 1x19}
      - {series: lowtide_samples_total, values: 0x90}
      - {series: 'lowtide_scale_nodes{pool="p",region="DE"}', values: -1x90}
    promql_expr_test:
      - {expr: 'max_over_time(ALERTS{alertstate="firing"}[80m])', eval_time: 90m, exp_samples: []}

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'up{job="lowtide",instance="a"}', values: 0x90}
      - {series: 'lowtide_degraded{pool="p",mode="grid"}', values: 1x90}
      - {series: 'lowtide_restarts_total{instance="a",part="policy"}', values: 0+1x90}
      - {series: 'lowtide_input_lag_records{intake="metrics"}', values: 0+1000x90}
      - {series: 'lowtide_round_seconds_bucket{instance="a",le="2.5"}', values: 0+10x90}
      - {series: 'lowtide_round_seconds_bucket{instance="a",le="10"}', values: 0+12x90}
      - {series: 'lowtide_round_seconds_bucket{instance="a",le="+Inf"}', values: 0+12x90}
      - {series: 'lowtide_rejected_total{topic="t"}', values: 0+1x90}
      - {series: lowtide_samples_total, values: 0+10x30 300x59}
      - {series: 'lowtide_scale_nodes{pool="p",region="DE"}', values: 2x90}
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 90m
        exp_samples: [{labels: "{}", value: 9}]
