// The server's status, and each rank's phase.

const STATUSES = {
  starting: "Starting",
  ready: "Ready",
  recovering: "Recovering",
  draining: "Draining",
  failing: "Failing",
  gone: "Not answering",
};

const ENDINGS = { failing: "Stopped by a fault", draining: "Shut down" };

/** If the server is gone, keeps its last known health, which may be the only hint of why. */
async function readHealth(lastKnown) {
  try {
    const health = await (await fetchWithKey("health")).json();
    if (health.status in STATUSES && health.ranks) return health;
  } catch {} // no connection, no answer in time, or a proxy's error page
  const last = lastKnown();
  const since = last.since ?? new Date().toLocaleTimeString();
  return { ...last, status: "gone", since, ending: last.ending ?? ENDINGS[last.status] };
}

/** A step counts only once it has ended, so a rank in a long one has a rate of 0 but is busy. */
function describeWork({ stepRate, isBusy } = {}) {
  if (stepRate > 0) return `${formatNumber(stepRate)} steps/s`;
  if (isBusy) return "working";
  return stepRate === 0 ? "idle" : "";
}

function showHealth(health, { activity, hitRate, acceptance } = {}) {
  const { status, ranks, problem, since, at_fault: atFault = [], replicas = [] } = health;
  byId("status").className = `dot ${status}`;
  setText(byId("status"), health.ending ?? STATUSES[status]);
  const silence = since && `No answer since ${since}.`;
  setText(byId("problem"), [problem, silence].filter(Boolean).join("\n"));
  document.title = (problem ? "⚠ " : "") + document.title.replace("⚠ ", "");

  const ready = replicas.filter((each) => each.status === "ready").length;
  const percent = (share) => Number.isFinite(share) && formatShare(share);
  const facts = {
    "Replicas ready": !since && replicas.length && `${ready} of ${replicas.length}`,
    Restarts: health.restarts && formatNumber(health.restarts),
    "Prefix cache hits": percent(hitRate),
    "Drafts accepted": percent(acceptance),
    "Fell back": health.fallbacks?.join(", "),
  };
  const known = Object.entries(facts).filter(([, value]) => value);
  const terms = ([name, value]) => [element("dt", "", name), element("dd", "", value)];
  byId("facts").replaceChildren(...known.flatMap(terms));

  const row = ({ rank, phase }) => {
    const replica = replicas.find((each) => each.ranks.includes(rank));
    let state = since ? "" : (replica?.status ?? status);
    if (state === "starting" && phase === "serving") state = "ready";
    if (atFault.includes(rank)) state = "failing";
    else if (state === "failing") state = ""; // this rank only waits for the rank at fault
    const place = replica ? `replica ${replica.replica}, ` : "";
    return element(
      "li",
      "",
      element("span", `dot ${state}`, `Rank ${rank}`),
      element("span", "phase", place + (since ? `last seen ${phase}` : phase)),
      element("span", "detail", state === "ready" ? describeWork(activity?.get(rank)) : ""),
    );
  };
  byId("ranks").replaceChildren(...ranks.map(row));
}
