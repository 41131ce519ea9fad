// The cards with each model's state and memory, and with the tiers of the chosen model's KV cache.

const TASK_NAMES = { generate: "Generate", embed: "Embed", score: "Rerank", classify: "Classify", transcribe: "Speech" };

const firstName = (model) => model.names[0] ?? model.adapters[0];

function showModels(offer, chosen, onChoose) {
  const models = offer?.models ?? [];
  byId("models-card").hidden = !offer;
  const largest = Math.max(1, ...models.map((each) => each.weight_bytes + each.cache_bytes));
  const row = (model) => {
    const name = firstName(model);
    const choose = button(`dot ${model.status}`, () => onChoose(name), name);
    choose.ariaCurrent = model === chosen;
    const held = model.held_requests ? `, ${model.held_requests} waiting` : "";
    const isAwake = model.status === "ready";
    const memory = [model.weight_bytes, isAwake ? model.cache_bytes : 0];
    return element(
      "li",
      model.status,
      choose,
      element("span", "state", model.status + held),
      offer.may_change_models && removeButton(name),
      model.weight_bytes && bar(...memory.map((bytes) => bytes / largest)),
      element("span", "detail", describeModel(model)),
      model.problem && element("span", "problem", model.problem),
    );
  };
  setChildren(byId("models"), models.map(row));
  showTiers(chosen?.cache_tiers ?? []);
}

function describeModel({ tasks, status, devices, weight_bytes: weights, cache_bytes: cache }) {
  const facts = [
    TASK_NAMES[tasks[0]],
    devices.length && `${devices.length > 1 ? "ranks" : "rank"} ${devices.join(", ")}`,
    weights && `${formatBytes(weights)} weights`,
    cache && status === "ready" && `${formatBytes(cache)} cache`,
    status === "unloaded" && "loads at its first request",
  ];
  return facts.filter(Boolean).join(" · ");
}

function showTiers(tiers) {
  byId("tiers-card").hidden = !tiers.length;
  const row = ({ name, capacity, cached, in_use: inUse, blocks_read: blocksRead, errors }) => {
    const facts = [
      name === "device" && `${formatShare(inUse)} in use`,
      cached === null ? "nothing written since the start" : `${formatShare(cached)} cached`,
      name !== "device" && `${counted(blocksRead, "block")} read back`,
    ];
    return element(
      "li",
      "",
      element("span", "tier", name),
      element("span", "state", name === "disk" ? formatBytes(capacity) : counted(capacity, "token")),
      bar(inUse, cached ?? 0),
      element("span", "detail", facts.filter(Boolean).join(" · ")),
      errors && element("span", "problem", `${counted(errors, "disk call")} failed or came late.`),
    );
  };
  setChildren(byId("tiers"), tiers.map(row));
}
