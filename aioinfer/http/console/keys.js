// Each API key's usage. /metrics gives an administrator every key's, and another key its own.

/** The metrics behind the table's columns, in order. */
const KEY_COUNTERS = ["requests", "prompt_tokens", "cached_tokens", "generation_tokens"];

function readKeys(samples) {
  const totalsOf = (counter) => {
    const totals = new Map();
    for (const { key, value } of samples(`aioinfer:key_${counter}_total`)) {
      totals.set(key, (totals.get(key) ?? 0) + value);
    }
    return totals;
  };
  const columns = KEY_COUNTERS.map(totalsOf);
  const refusals = totalsOf("refusals");
  return samples("aioinfer:key_concurrent_requests").map(({ key, value }) => ({
    name: key,
    running: value,
    refused: refusals.get(key),
    counts: columns.map((totals) => totals.get(key) ?? 0),
  }));
}

function showKeys(keys) {
  byId("keys-card").hidden = !keys.length;
  const cell = (count) => Object.assign(element("td", "", formatCompact(count)), { title: formatNumber(count) });
  const row = ({ name, running, refused, counts }) => {
    const notes = [running && `${formatNumber(running)} running`, refused && `${formatNumber(refused)} refused`];
    const note = element("span", "detail", notes.filter(Boolean).join(", "));
    return element("tr", "", element("th", "", name, note), ...counts.map(cell));
  };
  setChildren(byId("keys"), keys.map(row));
}
