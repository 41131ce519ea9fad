// One reply on the page, as it grows.

const OPENING_FENCE = /^([ \t]*)(`{3,}(?=[^`]*$)|~{3,})/;

/** Splits text into alternating prose and code. As in Markdown, an open fence runs to the end. */
function splitAtFences(text) {
  const parts = [[]];
  let open = null;
  for (const line of text.split(/\r?\n/)) {
    const bare = line.trim();
    if (!open && (open = OPENING_FENCE.exec(line))) parts.push([]);
    else if (!open) parts.at(-1).push(line);
    else if (bare.startsWith(open[2]) && !bare.replaceAll(open[2][0], "")) {
      open = null;
      parts.push([]);
    } else parts.at(-1).push(line.slice(Math.min(open[1].length, line.search(/\S|$/))));
  }
  return parts.map((lines) => lines.join("\n"));
}

class Reply {
  #thought = element("p", "thought");
  #reasoning = element("details", "", element("summary", "", "Reasoning"), this.#thought);
  #answer = element("div", "answer");
  #asked = performance.now();
  #first = null;
  #tokens = 0;
  #ending = "";
  text = "";
  node = element("article", "reply", this.#reasoning, this.#answer);

  constructor({ name, model }) {
    this.maxLength = model.max_length;
    this.model = name;
    if (model.status !== "ready") this.#answer.dataset.note = "Waiting for the model to be ready ";
    this.#reasoning.hidden = true;
    this.node.setAttribute("aria-busy", "true");
  }

  add({ choices: [choice], usage }) {
    const thought = choice?.delta?.reasoning;
    const text = choice?.delta?.content ?? choice?.text;
    if (thought || text) this.#first ??= performance.now();
    if (thought) {
      if (this.#reasoning.hidden) Object.assign(this.#reasoning, { hidden: false, open: true });
      this.#thought.append(this.#thought.firstChild ? thought : thought.trimStart());
    }
    const added = this.text ? text : text?.trimStart();
    if (added) {
      this.text += added;
      this.#answer.append(added);
    }
    if (choice?.finish_reason === "length") this.#ending = "reached the token limit";
    if (usage) this.#tokens = usage.completion_tokens;
    if (this.#ending && usage?.total_tokens >= this.maxLength) this.#ending = "filled the context";
  }

  /** Shows a result that is not streamed text. */
  show(...nodes) {
    this.node.append(...nodes);
  }

  fail(error) {
    if (error.name === "AbortError") this.#ending = "stopped";
    else this.node.append(element("p", "problem", explain(error)));
  }

  /** `notes` join the facts below the reply. */
  end(...notes) {
    const seconds = (performance.now() - this.#asked) / 1000;
    const facts = [
      this.model,
      ...notes,
      this.#tokens && `${counted(this.#tokens, "token")} in ${formatSeconds(seconds)}`,
      notes.length && formatSeconds(seconds),
      this.#first && `first after ${formatSeconds((this.#first - this.#asked) / 1000)}`,
      this.#ending,
    ];
    this.node.append(element("footer", "", facts.filter(Boolean).join(" · ")));
    const parts = splitAtFences(this.text);
    const prose = (part) => (parts.length > 1 ? part.replace(/^\n+/, "").trimEnd() : this.text);
    const nodes = parts.map((part, index) => (index % 2 ? element("pre", "", part) : prose(part)));
    this.#answer.replaceChildren(...nodes);
    this.node.setAttribute("aria-busy", "false");
  }
}
