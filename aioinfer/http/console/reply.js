// One reply on the page, as it grows.

const FENCED_CODE = /\n*^```\w*\n([^]*?)\n```$\n*/m;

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

  constructor(model) {
    this.model = model;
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
  }

  fail(error) {
    if (error.name === "AbortError") this.#ending = "stopped";
    else {
      const text = error instanceof TypeError ? "The connection failed." : error.message;
      this.node.append(element("p", "problem", text));
    }
  }

  end() {
    const seconds = (performance.now() - this.#asked) / 1000;
    const facts = [
      this.model,
      this.#tokens && `${formatNumber(this.#tokens)} tokens in ${formatSeconds(seconds)}`,
      this.#first && `first after ${formatSeconds((this.#first - this.#asked) / 1000)}`,
      this.#ending,
    ];
    this.node.append(element("footer", "", facts.filter(Boolean).join(" · ")));
    const parts = this.text.split(FENCED_CODE); // every second one is code
    const nodes = parts.map((part, index) => (index % 2 ? element("pre", "", part) : part));
    this.#answer.replaceChildren(...nodes);
    this.node.setAttribute("aria-busy", "false");
  }
}
