// What the chat, pooling and speech panels have in common: a form, a log, and one request at a time.

class Panel {
  /**
   * Where requests go: `{name, task, model, offer}`, of which the last two are from /console.json.
   * Null while another panel is shown, or the server takes no requests.
   */
  target = null;
  /** Stops the request that is under way, if there is one. */
  running = null;

  /** `name` is the id of the form, and with `-log` that of the log. */
  constructor(bench, name) {
    this.bench = bench;
    this.form = byId(name);
    this.log = byId(`${name}-log`);
    this.submit = this.form.querySelector(".primary");
    this.label = this.submit.textContent;
    onSubmit(name, () => (this.running ? this.running.abort() : this.send()));
    // Ignore a double click's second click: the first turned Send into Stop.
    this.submit.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
    this.form.querySelector(".clear").addEventListener("click", () => this.clear());
    addEventListener("keydown", (event) => event.key === "Escape" && this.running?.abort());
    followEnd(byId("scroller"), this.log);
  }

  setTarget(target) {
    this.target = target;
    this.showButton();
  }

  setVisible(isVisible) {
    this.form.hidden = !isVisible;
    this.log.hidden = !isVisible;
  }

  focus() {
    (this.form.querySelector("textarea") ?? this.submit).focus();
  }

  clear() {
    this.running?.abort();
    this.log.replaceChildren();
    this.focus();
  }

  /** Takes the files that were dropped on the page. */
  receive() {}

  showButton() {
    setText(this.submit, this.running ? "Stop" : this.label);
    this.submit.disabled = !this.running && !this.target;
  }

  append(...nodes) {
    this.log.append(...nodes);
    byId("scroller").scrollTop = byId("scroller").scrollHeight;
  }

  /** Calls `work` with a signal that Stop and Esc abort. Returns what it threw, or null. */
  async run(work) {
    this.running = new AbortController();
    this.showButton();
    try {
      await work(this.running.signal);
      return null;
    } catch (error) {
      if (error instanceof KeyRefused) this.bench.lock();
      return error;
    } finally {
      this.running = null;
      this.showButton();
    }
  }

  /** Shows `asked` and a reply, which `work` fills. `work` returns the notes for its footer. */
  async ask(asked, work) {
    const reply = new Reply(this.target);
    this.append(asked, reply.node);
    let notes = [];
    const failure = await this.run(async (signal) => (notes = await work(reply, signal)));
    if (failure) reply.fail(failure);
    reply.end(...notes);
  }
}

/** Keeps the end in view as the content grows, except while the reader has scrolled up from it. */
function followEnd(scroller, content) {
  let end = 0;
  new ResizeObserver(() => {
    if (content.hidden) return;
    if (scroller.scrollTop >= end - 8) scroller.scrollTop = scroller.scrollHeight;
    end = scroller.scrollHeight - scroller.clientHeight;
  }).observe(content);
}
