// The left side: the key prompt, the settings and the conversation.

const COMPLETION_TOKENS = 256; // a base model seldom stops by itself
const POOLING_REQUESTS = {
  embed: ["makes embeddings", "v1/embeddings", { input: "Hello" }],
  score: ["scores pairs of texts", "v1/rerank", { query: "Hello", documents: ["Hi", "Bye"] }],
  classify: ["classifies texts", "classify", { input: "Hello" }],
};

class Chat {
  /** The server's capabilities. Null until the server is ready and has accepted the key. */
  offer = null;
  /** Stops the reply that is under way, if there is one. */
  running = null;
  #ready = false;
  /** The turns on the page, which are those that the next request holds. */
  #history = [];
  /** The notice about a message that got no answer, and was put back in the input box. */
  #unanswered = null;
  #attachments = new Attachments();

  constructor() {
    const onSubmit = (id, action) =>
      byId(id).addEventListener("submit", (event) => {
        event.preventDefault();
        action();
      });
    onSubmit("settings", () => byId("prompt").focus());
    onSubmit("composer", () => (this.running ? this.running.abort() : this.#send()));
    // Ignore a double click's second click: the first turned Send into Stop.
    byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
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
      this.offer = null; // the server may come back with another model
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
    byId("welcome").className = "greeting";
    this.#attachments.allow(chats ? offer.max_images : 0);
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
    byId("welcome").className = "";
    setText(byId("welcome-title"), title);
    setText(byId("welcome-text"), text);
    setText(byId("example"), example);
    byId("example").hidden = !example;
  }

  #showButton() {
    setText(byId("send"), this.running ? "Stop" : "Send");
    byId("send").disabled = !this.running && !this.offer;
  }

  #request(prompt, images) {
    const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
    const fields = { model: byId("model").value, temperature: number("temperature") };
    const limit = number("max-tokens");
    if (!this.offer.has_chat_template) {
      return ["v1/completions", { ...fields, prompt, max_tokens: limit ?? COMPLETION_TOKENS }];
    }
    const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
    const content = images.length ? [...parts, { type: "text", text: prompt }] : prompt;
    const messages = [...this.#history.flatMap((turn) => turn.messages), { role: "user", content }];
    const system = byId("system").value;
    if (system.trim()) messages.unshift({ role: "system", content: system });
    return ["v1/chat/completions", { ...fields, messages, max_tokens: limit }];
  }

  async #send() {
    const [prompt, images] = [byId("prompt").value, this.#attachments.urls];
    if (this.running || !this.offer || !(prompt.trim() || images.length)) return;
    if (!byId("settings").reportValidity()) return;
    const [path, fields] = this.#request(prompt, images);
    const asked = element("p", "asked", ...images.map(thumbnail), prompt);
    const reply = new Reply(fields.model, this.offer.max_length);
    const history = this.#history; // Clear replaces it, and this turn must not enter the new one
    byId("prompt").value = "";
    byId("prompt").focus();
    this.#attachments.show([]);
    this.#unanswered?.remove();
    byId("turns").append(asked, reply.node);
    byId("scroller").scrollTop = byId("scroller").scrollHeight;
    this.running = new AbortController();
    this.#showButton();
    let failure = null;
    try {
      for await (const chunk of stream(path, fields, this.running.signal)) reply.add(chunk);
    } catch (error) {
      failure = error;
      if (error instanceof TooLong && history.length) this.#offerRoom(reply);
      else reply.fail(error);
      if (error instanceof KeyRefused) this.#lock();
    }
    if (failure && !reply.text) {
      if (history === this.#history) this.#takeBack(prompt, images);
      asked.remove();
      this.#unanswered = reply.node;
    } else if (fields.messages) {
      const messages = [fields.messages.at(-1), { role: "assistant", content: reply.text }];
      history.push({ messages, nodes: [asked, reply.node] });
    }
    reply.end();
    this.running = null;
    this.#showButton();
  }

  #takeBack(prompt, images) {
    byId("prompt").value = [prompt, byId("prompt").value].filter(Boolean).join("\n");
    this.#attachments.show([...images, ...this.#attachments.urls]);
  }

  #offerRoom(reply) {
    const forgetting = (label, count) => {
      const button = element("button", "", label);
      button.addEventListener("click", () => {
        for (const turn of this.#history.splice(0, count)) turn.nodes.forEach((node) => node.remove());
        this.#send();
      });
      return button;
    };
    const turns = this.#history.length;
    const ways = [forgetting("Send in a new conversation", turns)];
    if (turns > 1) ways.unshift(forgetting("Forget the older half and send", Math.ceil(turns / 2)));
    const limit = formatNumber(this.offer?.max_length ?? NaN);
    reply.fail(new Error(`The conversation is full: the model's context is ${limit} tokens.`));
    reply.node.append(element("div", "ways", ...ways));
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
