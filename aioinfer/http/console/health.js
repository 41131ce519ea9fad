// The server's status, and each rank's phase.

const STATUSES = {
  starting: "Starting",
  ready: "Ready",
  recovering: "Recovering",
  draining: "Draining",
  failing: "Failing",
  gone: "Not answering",
};

/** A server that has gone keeps its last words, which may be all there is to say why. */
async function readHealth(last) {
  try {
    const health = await (await peek("health")).json();
    if (health.status in STATUSES && health.ranks) return health;
  } catch {} // no connection, no answer in time, or a proxy's error page
  const since = last.since ?? new Date().toLocaleTimeString();
  return { ...last, status: "gone", since };
}

function showHealth(health, stepRates = []) {
  const { status, ranks, problem, since, at_fault: atFault = [], replicas = [] } = health;
  byId("status").className = `dot ${status}`;
  setText(byId("status"), STATUSES[status]);
  const silence = since && `No answer since ${since}.`;
  setText(byId("problem"), [silence, problem].filter(Boolean).join("\n"));

  const row = ({ rank, phase }) => {
    const replica = replicas.find((each) => each.ranks.includes(rank));
    let state = since ? "" : (replica?.status ?? status);
    if (state === "starting" && phase === "serving") state = "ready";
    if (atFault.includes(rank)) state = "failing";
    else if (state === "failing") state = ""; // it only waits for the rank at fault
    const rate = stepRates[rank];
    const work = rate > 0 ? `${formatNumber(rate)} steps/s` : rate === 0 ? "idle" : "";
    return element(
      "li",
      "",
      element("span", `dot ${state}`, `Rank ${rank}`),
      element("span", "phase", since ? `last seen ${phase}` : phase),
      element("span", "detail", state === "ready" ? work : ""),
    );
  };
  byId("ranks").replaceChildren(...ranks.map(row));
}
