// The four plots. A point is what `compareMetrics` returns.

const WINDOW_MS = 120_000;

const shown = (value, format = formatNumber) => (Number.isFinite(value) ? format(value) : "–");

const PLOTS = {
  tokens: {
    title: "Tokens/s",
    first: (point) => (point.pools ? point.promptRate : point.generatedRate),
    detail: ({ pools, promptRate }) =>
      pools ? "of input" : `generated${promptRate ? `, ${shown(promptRate)} read` : ""}`,
    format: formatNumber,
    least: 10,
  },
  "first-token": {
    title: "First token",
    first: (point) => point.firstToken,
    detail: () => "mean wait",
    format: formatSeconds,
    least: 0.01,
    dots: true, // there is a value only when a request has begun
  },
  queue: {
    title: "Queue",
    first: (point) => point.running,
    second: (point) => point.waiting,
    detail: ({ waiting }) => `running${waiting ? `, ${shown(waiting)} waiting (dashed)` : ""}`,
    format: formatNumber,
    least: 2,
  },
  cache: {
    title: "KV cache",
    first: (point) => point.cache,
    detail: ({ caches }) => (caches > 1 ? "in use, in the fullest" : "in use"),
    format: formatShare,
    least: 0.01,
  },
};

class Plots {
  #points = [];

  constructor() {
    for (const [name, plot] of Object.entries(PLOTS)) {
      const figure = byId("plot").content.firstElementChild.cloneNode(true);
      figure.id = `plot-${name}`;
      figure.classList.toggle("dots", Boolean(plot.dots));
      setText(figure.querySelector("h2"), plot.title);
      byId("plots").append(figure);
    }
  }

  /** A point with nothing but its time breaks the lines. */
  add(point) {
    this.#points = [...this.#points.filter(({ time }) => time > point.time - WINDOW_MS), point];
    for (const [name, plot] of Object.entries(PLOTS)) this.#draw(byId(`plot-${name}`), plot, point);
  }

  #draw(figure, { first, second = () => NaN, detail, format, least, dots }, now) {
    const part = (selector) => figure.querySelector(selector);
    const known = (read) => this.#points.map(read).filter(Number.isFinite);
    const top = roundUp(Math.max(least, ...known(first), ...known(second)));
    const runsOf = (read) => {
      const runs = [[]];
      for (const point of this.#points) {
        const x = 100 - (100 * (now.time - point.time)) / WINDOW_MS;
        const y = 100 - (100 * read(point)) / top;
        if (Number.isFinite(y)) runs.at(-1).push([x.toFixed(1), y.toFixed(1)]);
        if (dots || !Number.isFinite(y)) runs.push([]);
      }
      return runs.filter((run) => run.length);
    };
    const line = (run) => `M${run.join("L")}h0`;
    const area = (run) => `${line(run)}V100H${run[0][0]}Z`;
    part(".area").setAttribute("d", runsOf(first).map(area).join(""));
    part(".first").setAttribute("d", runsOf(first).map(line).join(""));
    part(".second").setAttribute("d", runsOf(second).map(line).join(""));
    setText(part(".value"), shown(dots ? known(first).at(-1) : first(now), format));
    setText(part(".detail"), detail(now));
    setText(part(".scale"), `0 to ${format(top)}`);
  }
}

/** Rounds up to 1, 2 or 5 times a power of ten, so that the scale seldom changes. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 5].find((factor) => factor * power >= value) ?? 10);
}
