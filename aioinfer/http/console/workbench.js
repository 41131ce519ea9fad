// The left side: the key prompt, the choice of a model, and the panel for that model's task.

class Workbench {
  /** The body of /console.json. Null until the server is ready and has accepted the key. */
  offer = null;
  #isReady = false;
  /** Counts what makes a reading of /console.json that is under way outdated. */
  #epoch = 0;
  /** When the shown offer was asked for. The reply to an earlier request may arrive later. */
  #offerAskedAt = 0;
  #panels = { generate: new Chat(this), transcribe: new Speech(this), pooling: new Pooling(this) };
  #panel = null;
  #name = null;

  constructor() {
    onSubmit("settings", () => this.#panel?.focus());
    onSubmit("unlock", () => {
      apiKey.keep(byId("key").value.trim());
      byId("key").value = "";
      this.#epoch++;
      this.refresh();
    });
    for (const id of ["model", "task"]) byId(id).addEventListener("change", () => this.#show());
    byId("picker").addEventListener("change", ({ target: picker }) => {
      if (this.#panel?.target) this.#panel.receive([...picker.files]);
      picker.value = "";
    });
    addEventListener("drop", (event) => this.onTransfer(event));
    addEventListener("dragover", (event) => event.preventDefault());
    listenForLoads(this);
  }

  get isBusy() {
    return Boolean(this.#panel?.running);
  }

  pickFiles(accept, multiple) {
    Object.assign(byId("picker"), { accept, multiple }).click();
  }

  onTransfer(event) {
    const { files, types } = event.clipboardData ?? event.dataTransfer;
    if (!files.length || types.includes("text/plain")) return; // copied cells include a picture
    event.preventDefault();
    if (this.#panel?.target) this.#panel.receive([...files]);
  }

  async follow({ status, ranks }) {
    this.#isReady = status === "ready";
    if (this.#isReady) return byId("unlock").hidden && this.refresh();
    byId("unlock").hidden = true;
    const phases = [...new Set(ranks.map((rank) => rank.phase))].join(", ");
    if (status === "starting") this.#close("The model is loading", `Now ${phases}.`);
    else this.#close("The server takes no requests", "This page resumes once it is ready.");
  }

  async refresh() {
    if (!this.#isReady) return;
    const epoch = this.#epoch;
    const askedAt = performance.now();
    try {
      const offer = await (await call("console.json")).json();
      if (epoch !== this.#epoch || askedAt < this.#offerAskedAt) return;
      this.#offerAskedAt = askedAt;
      this.#open(offer);
    } catch (error) {
      if (epoch !== this.#epoch) return;
      if (error instanceof KeyRefused) this.lock();
      else if (!this.offer) this.#close("The models cannot be reached", explain(error));
    }
  }

  lock() {
    this.#close("This server needs an API key", "It stays in this tab, and goes only to this server.");
    setText(byId("key-problem"), apiKey.value && "The server refused that key.");
    this.#hideForms();
    byId("unlock").hidden = false;
    byId("key").focus();
  }

  /** Choosing a model only changes the page. The model wakes when a request is sent to it. */
  choose(name) {
    byId("model").value = name;
    this.#show();
  }

  #open(offer) {
    const wasHidden = byId("settings").hidden;
    this.offer = offer;
    byId("unlock").hidden = true;
    byId("open-load").hidden = !offer.may_change_models;
    const options = ({ names, adapters }) => [
      ...names.map((name) => new Option(name, name)),
      ...adapters.map((name) => new Option(`${name} (adapter)`, name)),
    ];
    setOptions(byId("model"), offer.models.flatMap(options));
    this.#show();
    if (wasHidden) this.#panel?.focus();
  }

  #show() {
    const { offer } = this;
    if (!offer) return;
    const name = byId("model").value;
    const model = offer.models.find((each) => [...each.names, ...each.adapters].includes(name));
    showModels(offer, model, (name) => this.choose(name));
    if (!model) {
      this.#hideForms();
      this.#panel?.setTarget(null);
      const advice = offer.may_change_models ? "Load one to begin." : "An administrator can change that.";
      return showWelcome("notice", "There is no model for you to use", advice);
    }
    // The tasks are unknown if the model's files could not be read. A request reads them again.
    const tasks = model.tasks.length ? model.tasks : ["generate"];
    if (name !== this.#name) byId("task").replaceChildren(); // a model starts with its own task
    this.#name = name;
    setOptions(byId("task"), tasks.map((task) => new Option(TASK_NAMES[task], task)));
    const task = byId("task").value;
    this.#panel = this.#panels[task] ?? this.#panels.pooling;
    for (const panel of Object.values(this.#panels)) {
      panel.setVisible(panel === this.#panel);
      panel.setTarget(panel === this.#panel ? { name, task, model, offer } : null);
    }
    byId("settings").hidden = false;
    byId("settings").className = task;
    byId("task-label").hidden = tasks.length < 2;
    document.title = `${document.title.startsWith("⚠ ") ? "⚠ " : ""}${name} · aioinfer`;
    showWelcome("greeting", ...this.#panel.open());
  }

  /** The forms and the conversation stay, since the server may come back. */
  #close(title, text) {
    this.#epoch++;
    this.offer = null;
    this.#panel?.setTarget(null);
    showModels(null);
    showWelcome("notice", title, text);
  }

  #hideForms() {
    byId("settings").hidden = true;
    if (this.#panel) this.#panel.form.hidden = true;
  }
}

/** Keeps the choice, if it is still among the options. */
function setOptions(select, options) {
  const { value } = select;
  setChildren(select, options);
  if (select.value !== value && options.some((option) => option.value === value)) select.value = value;
}

/** A greeting is shown only above an empty log, and a notice always. */
function showWelcome(kind, title, text, example = "") {
  byId("welcome").className = kind;
  setText(byId("welcome-title"), title);
  setText(byId("welcome-text"), text);
  setText(byId("example"), example);
  byId("example").hidden = !example;
}
