// Polls the server's health, metrics and models, and updates the rest of the page with them.

// Rank 0 renders the metrics on its event loop. So they are read every other tick, unless somebody
// here is waiting for the model to load or for a reply, and never for a tab that nobody sees.
const TICK_MS = 1000;

async function readMetrics() {
  try {
    const response = await fetchWithKey("metrics");
    return response.ok ? parseMetrics(await response.text(), performance.now()) : null;
  } catch {
    return null; // the next reading of /health reports the failure
  }
}

async function watch(bench, plots) {
  let health = { ranks: [] };
  let pushed = null; // the last pushed health, until a poll that began later replaces it
  let before = null;
  const followKey = listenForHealth((news) => {
    showHealth((health = pushed = news), before ?? {});
    if (news.status !== "ready") bench.follow(news);
  });
  for (let tick = 0; ; tick++) {
    if (document.hidden) {
      if (before) plots.add({ time: performance.now() });
      before = null;
    } else if (tick % 2 === 0 || !before || bench.isBusy || health.status === "starting") {
      followKey();
      pushed = null;
      const read = await readHealth(() => health);
      health = read.status === "gone" ? read : (pushed ?? read);
      const now = health.status === "gone" ? null : await readMetrics();
      const point = now ? compareMetrics(before, now) : { time: performance.now() };
      before = now && point;
      showHealth(health, point);
      showKeys(point.keys ?? []);
      const pools = bench.offer?.models.every(({ tasks }) => tasks[0] in POOLING_TASKS);
      plots.add({ ...point, pools });
      await bench.follow(health);
    }
    await new Promise((resolve) => setTimeout(resolve, TICK_MS));
  }
}

byId("docs-link").href = `${BASE}docs`;
byId("metrics-link").href = `${BASE}metrics`;
apiKey.recall();
watch(new Workbench(), new Plots());
