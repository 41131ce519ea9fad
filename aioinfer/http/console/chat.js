// A conversation with a model that generates, or plain completion if it has no chat template.

const COMPLETION_TOKENS = 256; // a base model seldom stops by itself

class Chat extends Panel {
  /** The turns on the page, which are those that the next request holds. */
  #history = [];
  /** The notice about a message that got no answer, and was put back in the input box. */
  #unanswered = null;
  #attachments = new Attachments();

  constructor(bench) {
    super(bench, "chat");
    byId("prompt").addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.send();
    });
    byId("prompt").addEventListener("paste", (event) => bench.onTransfer(event));
    byId("attach").addEventListener("click", () => {
      const kinds = Object.keys(this.target?.model.max_media ?? {});
      bench.pickFiles(kinds.map((kind) => MEDIA[kind].types).join(), true);
    });
  }

  /** A model that is not loaded yet is assumed to have a chat template. */
  get #chats() {
    return this.target.model.has_chat_template !== false;
  }

  /** Fits the form to the target, and returns the title and the text of the greeting. */
  open() {
    const { max_length: maxLength, max_media: maxMedia } = this.target.model;
    const chats = this.#chats;
    byId("system-label").hidden = !chats;
    byId("attach").hidden = !chats || !Object.keys(maxMedia).length;
    byId("max-tokens").placeholder = chats ? "default" : Math.min(COMPLETION_TOKENS, maxLength);
    byId("prompt").placeholder = chats ? "Message" : "Text to continue";
    const keys = "Enter sends, Shift+Enter starts a line, and Esc stops a reply.";
    const base = "This model has no chat template, so it continues what you write.";
    return chats ? ["Say hello", keys] : ["Start a text", `${base} ${keys}`];
  }

  receive(files) {
    this.#attachments.add(files, this.target);
  }

  clear() {
    super.clear();
    this.#history = [];
    this.#attachments.clear();
  }

  /** `kept` replaces the history, but only once the server has accepted the request. */
  async send(kept = this.#history) {
    const turn = { prompt: byId("prompt").value, files: this.#attachments.files };
    if (this.running || !this.target || !(turn.prompt.trim() || turn.files.length)) return;
    if (!byId("settings").reportValidity()) return;
    const { target } = this;
    const chats = this.#chats;
    const draft = new Draft(target, readSettings(), chats ? kept : [], turn);
    const asked = element("p", "asked", ...turn.files.map(preview), turn.prompt);
    const reply = new Reply(target);
    const history = this.#history; // Clear replaces it, and this turn must not enter the new one
    byId("prompt").value = "";
    this.focus();
    this.#attachments.show([]);
    this.#unanswered?.remove();
    this.append(asked, reply.node);

    let room = null;
    const failure = await this.run(async (signal) => {
      try {
        let isAccepted = false;
        for await (const chunk of chats ? converse(draft, signal) : complete(draft, signal)) {
          if (chats && !isAccepted) shorten(history, kept);
          isAccepted = true;
          reply.add(chunk);
        }
      } catch (error) {
        if (chats && isMisfit(error)) room = await findRoom(draft, error, signal);
        if (target.model.has_chat_template === null) await this.bench.refresh();
        throw room ? new Error(room.cause) : nameFile(error, draft.files);
      }
    });

    if (failure) reply.fail(failure);
    if (room?.ways.length) {
      const ways = room.ways.map(([label, kept]) => button("", () => this.send(kept), label));
      reply.show(element("div", "ways", ...ways));
    }
    reply.end();
    if (!failure || reply.text) {
      if (chats) history.push({ ...turn, answer: reply.text, asked, replied: reply.node });
      return;
    }
    asked.remove();
    this.#unanswered = reply.node;
    if (history !== this.#history) return;
    byId("prompt").value = [turn.prompt, byId("prompt").value].filter(Boolean).join("\n");
    this.#attachments.show([...turn.files, ...this.#attachments.files]);
    // The request has loaded the model, which turns out to have no chat template.
    const isBaseModel = chats && this.target?.name === target.name && !this.#chats;
    if (isBaseModel && failure.name !== "AbortError") this.send();
  }
}

function readSettings() {
  const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
  const system = byId("system").value;
  return { system, temperature: number("temperature"), max_tokens: number("max-tokens") };
}

function converse(draft, signal) {
  draft.check();
  return stream("v1/chat/completions", draft.fields, signal);
}

/** The server ends a reply at the end of the context, whatever `max_tokens` is. */
function complete({ target, settings, turn }, signal) {
  if (turn.files.length) throw new Error("A model without a chat template takes no files.");
  const { temperature, max_tokens = COMPLETION_TOKENS } = settings;
  const fields = { model: target.name, prompt: turn.prompt, temperature, max_tokens };
  return stream("v1/completions", fields, signal);
}

/** Makes the history, and the page, hold only the turns and files that `kept` has. */
function shorten(history, kept) {
  for (const { asked, replied, prompt, files } of history) {
    const turn = kept.find((each) => each.asked === asked);
    if (!turn) {
      asked.remove();
      replied.remove();
    } else if (turn.files.length < files.length) {
      const names = files.map((file) => file.name).join(", ");
      asked.replaceChildren(element("span", "file", `Forgotten: ${names}`), prompt);
    }
  }
  history.splice(0, Infinity, ...kept);
}

/** The server numbers a request's files, as in "Image 2". The reader knows them by name. */
function nameFile(error, files) {
  const [numbered, kind, number] = /^(Image|Video|Audio) (\d+)\b/.exec(error.message) ?? [];
  const file = files.filter((each) => each.kind === kind?.toLowerCase())[number - 1];
  return file ? new Error(file.name + error.message.slice(numbered.length)) : error;
}
