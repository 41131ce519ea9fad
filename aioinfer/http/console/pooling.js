// Embedding, reranking and classifying a few texts, one on each line.

/** `rows` turns a reply into a text, a score and a note for each row of the result. */
const POOLING_TASKS = {
  embed: {
    greeting: ["Compare texts", "Each line is embedded, and compared with the first."],
    path: "v1/embeddings",
    body: (texts) => ({ input: texts }),
    rows: ({ data }, texts) =>
      data.map(({ embedding }, index) => {
        const start = embedding.slice(0, 4).map((value) => value.toFixed(3));
        return [texts[index], cosine(data[0].embedding, embedding), `[${start.join(", ")}, …]`];
      }),
    note: ({ data }) => `cosine similarity in ${counted(data[0].embedding.length, "dimension")}`,
  },
  score: {
    greeting: ["Rank documents", "Each line is a document, which is scored against the query."],
    path: "v1/rerank",
    body: (documents, query) => ({ query, documents }),
    rows: ({ results }, texts) => results.map((each) => [texts[each.index], each.relevance_score]),
    note: () => "relevance",
  },
  classify: {
    greeting: ["Classify texts", "Each line gets its likeliest label."],
    path: "classify",
    body: (texts) => ({ input: texts }),
    rows: ({ data }, texts) =>
      data.map(({ probs, label }, index) => [texts[index], Math.max(...probs), label]),
    note: () => "the label's score",
  },
};

function cosine(first, second) {
  const dot = (left, right) => left.reduce((sum, value, index) => sum + value * right[index], 0);
  return dot(first, second) / Math.sqrt(dot(first, first) * dot(second, second));
}

const shellQuote = (text) => `'${text.replaceAll("'", "'\\''")}'`;

class Pooling extends Panel {
  constructor(bench) {
    super(bench, "pooling");
    byId("texts").addEventListener("keydown", (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) this.form.requestSubmit();
    });
  }

  /** Fits the form to the target, and returns the greeting with the same request for curl. */
  open() {
    const { name, task } = this.target;
    const { greeting, path, body } = POOLING_TASKS[task];
    byId("query").hidden = task !== "score";
    byId("query").disabled = task !== "score";
    const key = apiKey.value && "-H 'Authorization: Bearer YOUR_KEY'";
    const json = JSON.stringify({ model: name, ...body(["Hi", "Bye"], "Hello") });
    const lines = [`curl ${shellQuote(BASE + path)}`, key, `-d ${shellQuote(json)}`];
    return [...greeting, lines.filter(Boolean).join(" \\\n  ")];
  }

  send() {
    const texts = byId("texts").value.split("\n").filter((line) => line.trim());
    if (!this.target || !texts.length) return;
    const { name, task } = this.target;
    const { path, body, rows, note } = POOLING_TASKS[task];
    const query = byId("query").value;
    const asked = element("p", "asked", task === "score" ? query : counted(texts.length, "text"));
    this.ask(asked, async (reply, signal) => {
      const result = await post(path, { model: name, ...body(texts, query) }, signal);
      reply.show(scoreList(rows(result, texts)));
      return [note(result), counted(result.usage.prompt_tokens, "token")];
    });
  }
}

/** Scores outside 0 to 1, such as a reranker's logits, widen the bars' scale. */
function scoreList(rows) {
  const scores = rows.map(([, score]) => score);
  const low = Math.min(0, ...scores);
  const range = Math.max(1, ...scores) - low;
  const row = ([text, score, note]) =>
    element(
      "li",
      "",
      element("span", "text", text),
      element("b", "", score.toFixed(3)),
      bar((score - low) / range),
      note && element("span", "detail", note),
    );
  return element("ol", "scores", ...rows.map(row));
}
