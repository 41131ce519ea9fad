// Parses Prometheus's text format, and computes rates from two readings.

const sum = (values) => values.reduce((total, value) => total + value, 0);

function parseLabels(text = "") {
  const unescape = (value) => value.replace(/\\(.)/g, (_, letter) => (letter === "n" ? "\n" : letter));
  const pairs = [...text.matchAll(/(\w+)="((?:[^"\\]|\\.)*)"/g)];
  return Object.fromEntries(pairs.map(([, name, value]) => [name, unescape(value)]));
}

function parseMetrics(text, time) {
  const lines = [...text.matchAll(/^([\w:]+)(?:\{([^\n]*)\})? (\S+)$/gm)];
  /** Returns the labels of each sample of a metric, with its `value`. */
  const samples = (name) =>
    lines.filter((line) => line[1] === name).map((line) => ({ ...parseLabels(line[2]), value: +line[3] }));
  const values = (name) => samples(`vllm:${name}`).map((sample) => sample.value);
  const caches = values("kv_cache_usage_perc");
  const total = (name) => (caches.length ? sum(values(name)) : NaN);
  return {
    time,
    generated: total("generation_tokens_total"),
    prompt: total("prompt_tokens_total"),
    firstTokens: total("time_to_first_token_seconds_count"),
    firstTokenSeconds: total("time_to_first_token_seconds_sum"),
    running: total("num_requests_running"),
    waiting: total("num_requests_waiting"),
    cache: Math.max(...caches),
    caches: caches.length,
    hitRate: total("prefix_cache_hits_total") / total("prefix_cache_queries_total"),
    acceptance:
      total("spec_decode_num_accepted_tokens_total") / total("spec_decode_num_draft_tokens_total"),
    devices: readDevices(samples),
    keys: readKeys(samples),
  };
}

/** Maps each rank's number in /health to its work, which may be that of several models. */
function readDevices(samples) {
  const steps = samples("aioinfer:rank_step_seconds_count");
  // A rank reports only once a second, so its engine knows sooner that a request has begun.
  const running = samples("vllm:num_requests_running").filter((each) => each.value);
  const devices = new Map();
  for (const { model_name: model, engine, rank, device, value } of samples("aioinfer:rank_busy")) {
    const work = devices.get(+device) ?? { steps: 0, isBusy: false };
    const own = steps.filter((each) => each.model_name === model && each.rank === rank);
    work.steps += sum(own.map((each) => each.value));
    work.isBusy ||= value > 0 || running.some((each) => each.model_name === model && each.engine === engine);
    devices.set(+device, work);
  }
  return devices;
}

/** A value is NaN or undefined if it is unknown, as while the model loads or across a restart. */
function compareMetrics(before, now) {
  const growth = (from, to) => (to >= from ? to - from : NaN);
  const grown = (name) => growth(before?.[name], now[name]);
  const seconds = (now.time - before?.time) / 1000;
  const activity = ([device, { steps, isBusy }]) => {
    const stepRate = growth(before?.devices.get(device)?.steps, steps) / seconds;
    return [device, { stepRate, isBusy }];
  };
  return {
    ...now,
    generatedRate: grown("generated") / seconds,
    promptRate: grown("prompt") / seconds,
    firstToken: grown("firstTokenSeconds") / grown("firstTokens"),
    activity: new Map([...now.devices].map(activity)),
  };
}
