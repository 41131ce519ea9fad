# Alert rules for Prometheus. List this file under `rule_files`, and name the scrape job `aioinfer`.
# The thresholds suit a chat service: change them to your own targets.
groups:
  - name: aioinfer
    rules:
      - alert: AioinferDown
        expr: up{job="aioinfer"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Its log has the cause and its exit code."

      - alert: AioinferFailingRequests
        expr: >-
          sum by (instance) (rate(aioinfer:http_errors_total{code=~"5..|stream"}[5m]))
          / sum by (instance) (rate(http_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.instance }} fail."

      - alert: AioinferRefusingRequests
        expr: >-
          sum by (instance) (rate(aioinfer:http_errors_total{code="429"}[5m]))
          / sum by (instance) (rate(http_requests_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of requests to {{ $labels.instance }} get a 429.
            aioinfer:key_refusals_total has the key and the limit.

      - alert: AioinferInvalidKeys
        expr: sum by (instance) (rate(aioinfer:http_errors_total{code="401"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps getting invalid keys. Its log has the addresses."

      - alert: AioinferKeysFileStale
        expr: aioinfer:keys_file_stale == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            The keys file of {{ $labels.instance }} cannot be used, so its last edit has revoked
            nothing. The log names the line.

      - alert: AioinferSlowFirstToken
        expr: >-
          histogram_quantile(0.95, sum by (instance, model_name, le)
          (rate(vllm:time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The p95 time to first token of {{ $labels.model_name }} on {{ $labels.instance }} is
            {{ $value | humanizeDuration }}.

      - alert: AioinferPreempting
        expr: >-
          sum by (instance, model_name) (rate(vllm:num_preemptions_total[10m])) > 0.1
          and max by (instance, model_name) (avg_over_time(vllm:kv_cache_usage_perc[10m])) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            The KV cache of {{ $labels.model_name }} on {{ $labels.instance }} is too small for its
            load. Lower --max-num-seqs, or give it more memory.

      - alert: AioinferRestarted
        expr: increase(aioinfer:restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Ranks of {{ $labels.model_name }} on {{ $labels.instance }} failed and were replaced."

      - alert: AioinferModelFailed
        expr: increase(aioinfer:model_failures_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} on {{ $labels.instance }} failed, or could not be loaded."

      - alert: AioinferNonFiniteValues
        expr: increase(aioinfer:non_finite_sequences_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} on {{ $labels.instance }} computed NaN or infinity."

      - alert: AioinferSlowKernels
        expr: aioinfer:fallback == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.operation }} failed its check on {{ $labels.instance }}, which is now slower."

      - alert: AioinferEventLoopLag
        expr: >-
          histogram_quantile(0.9, sum by (instance, le)
          (rate(aioinfer:event_loop_lag_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "HTTP and text are the bottleneck on {{ $labels.instance }}, or its CPU is shared."
