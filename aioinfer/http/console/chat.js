// The left side: the key prompt, the settings and the conversation.

const COMPLETION_TOKENS = 256; // a base model seldom stops by itself
const POOLING_REQUESTS = {
  embed: ["makes embeddings", "v1/embeddings", { input: "Hello" }],
  score: ["scores pairs of texts", "v1/rerank", { query: "Hello", documents: ["Hi", "Bye"] }],
  classify: ["classifies texts", "classify", { input: "Hello" }],
};

class Chat {
  /** What the server can do. Null until it is ready and has taken the key. */
  offer = null;
  /** Stops the reply that is under way, if there is one. */
  running = null;
  #ready = false;
  #history = [];

  constructor() {
    const onSubmit = (id, action) =>
      byId(id).addEventListener("submit", (event) => {
        event.preventDefault();
        action();
      });
    onSubmit("settings", () => byId("prompt").focus());
    onSubmit("composer", () => (this.running ? this.running.abort() : this.#send()));
    onSubmit("unlock", () => {
      apiKey.keep(byId("key").value.trim());
      byId("key").value = "";
      this.#refresh();
    });
    byId("prompt").addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.#send();
    });
    byId("clear").addEventListener("click", () => {
      this.running?.abort();
      this.#history = [];
      byId("turns").replaceChildren();
      byId("prompt").focus();
    });
    followEnd(byId("scroller"), byId("turns"));
    addEventListener("keydown", (event) => event.key === "Escape" && this.running?.abort());
    // Adapters come and go. They are not polled for, since each call is a line in the log.
    addEventListener("focus", () => this.offer && this.#refresh());
    byId("model").addEventListener("focus", () => this.#refresh());
  }

  async follow({ status, ranks }) {
    this.#ready = status === "ready";
    if (!this.#ready) {
      this.offer = null; // it may come back with another model
      const phases = [...new Set(ranks.map((rank) => rank.phase))].join(", ");
      if (status === "starting") this.#welcome("The model is loading", `Now ${phases}.`);
      else this.#welcome("The server takes no requests", "This page resumes once it is ready.");
      byId("unlock").hidden = true;
    } else if (!this.offer && byId("unlock").hidden) await this.#refresh();
    this.#showButton();
  }

  async #refresh() {
    if (!this.#ready) return;
    try {
      const offer = await (await call("console.json")).json();
      if (JSON.stringify(offer) !== JSON.stringify(this.offer)) this.#open(offer);
    } catch (error) {
      if (error instanceof KeyRefused) this.#lock();
      else if (!this.offer) this.#welcome("The model cannot be reached", error.message);
    }
  }

  #lock() {
    this.offer = null;
    this.#welcome("This server needs an API key", "It stays in this tab, and goes only to this server.");
    setText(byId("key-problem"), apiKey.value && "The server refused that key.");
    byId("settings").hidden = byId("composer").hidden = true;
    byId("unlock").hidden = false;
    byId("key").focus();
  }

  #open(offer) {
    this.offer = offer;
    const generates = offer.tasks.includes("generate");
    const wasHidden = byId("composer").hidden;
    byId("unlock").hidden = true;
    byId("settings").hidden = byId("composer").hidden = !generates;
    document.title = `${offer.models[0]} · aioinfer`;
    if (!generates) return this.#explainPooling(offer);

    const chosen = byId("model").value;
    const option = (label, name) => new Option(label, name, false, name === chosen);
    byId("model").replaceChildren(
      ...offer.models.map((name) => option(name, name)),
      ...offer.adapters.map((name) => option(`${name} (adapter)`, name)),
    );
    const chats = offer.has_chat_template;
    byId("system-label").hidden = !chats;
    byId("max-tokens").placeholder = chats ? "default" : COMPLETION_TOKENS;
    byId("prompt").placeholder = chats ? "Message" : "Text to continue";
    const keys = "Enter sends, Shift+Enter starts a line, and Esc stops a reply.";
    const base = "This model has no chat template, so it continues what you write.";
    this.#welcome(chats ? "Say hello" : "Start a text", chats ? keys : `${base} ${keys}`);
    this.#showButton();
    if (wasHidden) byId("prompt").focus();
  }

  #explainPooling({ models, tasks }) {
    const task = Object.keys(POOLING_REQUESTS).find((each) => tasks.includes(each));
    const [purpose, path, body] = POOLING_REQUESTS[task];
    const url = `'${(BASE + path).replaceAll("'", "%27")}'`;
    const key = apiKey.value && " -H 'Authorization: Bearer YOUR_KEY'";
    const example = `curl ${url}${key} \\\n  -d '${JSON.stringify(body)}'`;
    byId("turns").replaceChildren();
    this.#history = [];
    this.#welcome(`${models[0]} ${purpose}`, "It writes no text, so it has no chat. Try:", example);
  }

  #welcome(title, text, example = "") {
    setText(byId("welcome-title"), title);
    setText(byId("welcome-text"), text);
    setText(byId("example"), example);
    byId("example").hidden = !example;
  }

  #showButton() {
    setText(byId("send"), this.running ? "Stop" : "Send");
    byId("send").disabled = !this.running && !this.offer;
  }

  #request(prompt) {
    const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
    const fields = { model: byId("model").value, temperature: number("temperature") };
    const limit = number("max-tokens");
    if (!this.offer.has_chat_template) {
      return ["v1/completions", { ...fields, prompt, max_tokens: limit ?? COMPLETION_TOKENS }];
    }
    const messages = [...this.#history, { role: "user", content: prompt }];
    const system = byId("system").value;
    if (system.trim()) messages.unshift({ role: "system", content: system });
    return ["v1/chat/completions", { ...fields, messages, max_tokens: limit }];
  }

  async #send() {
    const prompt = byId("prompt").value;
    if (this.running || !this.offer || !prompt.trim()) return;
    if (!byId("settings").reportValidity()) return;
    const [path, fields] = this.#request(prompt);
    const reply = new Reply(fields.model);
    const history = this.#history; // Clear replaces it, and this turn must not enter the new one
    byId("prompt").value = "";
    byId("prompt").focus();
    byId("turns").append(element("p", "asked", prompt), reply.node);
    byId("scroller").scrollTop = byId("scroller").scrollHeight;
    this.running = new AbortController();
    this.#showButton();
    try {
      for await (const chunk of stream(path, fields, this.running.signal)) reply.add(chunk);
    } catch (error) {
      reply.fail(error);
      if (error.name !== "AbortError" && !reply.text) byId("prompt").value ||= prompt;
      if (error instanceof KeyRefused) this.#lock();
    }
    if (reply.text) {
      history.push({ role: "user", content: prompt }, { role: "assistant", content: reply.text });
    }
    reply.end();
    this.running = null;
    this.#showButton();
  }
}

/** Keeps the end in view as the content grows, except while the reader has scrolled up from it. */
function followEnd(scroller, content) {
  let end = 0;
  new ResizeObserver(() => {
    if (scroller.scrollTop >= end - 8) scroller.scrollTop = scroller.scrollHeight;
    end = scroller.scrollHeight - scroller.clientHeight;
  }).observe(content);
}
