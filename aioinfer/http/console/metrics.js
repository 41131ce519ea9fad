// Parses Prometheus's text format, and computes rates from two readings.

function parseMetrics(text, time) {
  const samples = [...text.matchAll(/^([\w:]+)(?:\{(.*)\})? (\S+)$/gm)];
  const all = (name) => samples.filter((sample) => sample[1] === name).map((sample) => +sample[3]);
  const replicas = all("vllm:kv_cache_usage_perc").length;
  const total = (name) => (replicas ? all(`vllm:${name}`).reduce((sum, each) => sum + each) : NaN);
  return {
    time,
    generated: total("generation_tokens_total"),
    prompt: total("prompt_tokens_total"),
    firstTokens: total("time_to_first_token_seconds_count"),
    firstTokenSeconds: total("time_to_first_token_seconds_sum"),
    running: total("num_requests_running"),
    waiting: total("num_requests_waiting"),
    cache: total("kv_cache_usage_perc") / replicas,
    hitRate: total("prefix_cache_hits_total") / total("prefix_cache_queries_total"),
    acceptance:
      total("spec_decode_num_accepted_tokens_total") / total("spec_decode_num_draft_tokens_total"),
    steps: all("aioinfer:rank_step_seconds_count"),
  };
}

/** A value is NaN or undefined if it is unknown, as while the model loads or across a restart. */
function compareMetrics(before, now) {
  const growth = (from, to) => (to >= from ? to - from : NaN);
  const grown = (name) => growth(before?.[name], now[name]);
  const seconds = (now.time - before?.time) / 1000;
  return {
    ...now,
    generatedRate: grown("generated") / seconds,
    promptRate: grown("prompt") / seconds,
    firstToken: grown("firstTokenSeconds") / grown("firstTokens"),
    stepRates: now.steps.map((steps, rank) => growth(before?.steps[rank], steps) / seconds),
  };
}
