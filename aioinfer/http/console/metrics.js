// From Prometheus's text to what happened between two readings of it.

function parseMetrics(text, time) {
  const samples = [...text.matchAll(/^([\w:]+)(?:\{(.*)\})? (\S+)$/gm)];
  const all = (name) => samples.filter((sample) => sample[1] === name).map((sample) => +sample[3]);
  const one = (name) => all(`vllm:${name}`)[0];
  return {
    time,
    generated: one("generation_tokens_total"),
    prompt: one("prompt_tokens_total"),
    firstTokens: one("time_to_first_token_seconds_count"),
    firstTokenSeconds: one("time_to_first_token_seconds_sum"),
    running: one("num_requests_running"),
    waiting: one("num_requests_waiting"),
    cache: one("kv_cache_usage_perc"),
    steps: all("aioinfer:rank_step_seconds_count"),
  };
}

/** What is not known, as while the model loads or across a restart, is NaN or undefined. */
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
