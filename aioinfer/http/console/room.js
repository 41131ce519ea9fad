// Why a chat's request does not fit, and which smaller conversations would.

class TooMany extends Error {}

/** One request of a chat: the earlier turns, and the new one. A turn is `{prompt, files, answer}`. */
class Draft {
  constructor(target, settings, history, turn) {
    Object.assign(this, { target, settings, history, turn });
    this.files = [...history, turn].flatMap((each) => each.files);
  }

  withHistory(history) {
    return new Draft(this.target, this.settings, history, this.turn);
  }

  get fields() {
    const { system, ...sampling } = this.settings;
    const messages = system.trim() ? [{ role: "system", content: system }] : [];
    for (const { prompt, files, answer } of [...this.history, this.turn]) {
      const parts = files.map(({ kind, url }) => ({ type: `${kind}_url`, [`${kind}_url`]: { url } }));
      const content = files.length ? [...parts, { type: "text", text: prompt }] : prompt;
      messages.push({ role: "user", content });
      if (answer !== undefined) messages.push({ role: "assistant", content: answer });
    }
    return { model: this.target.name, messages, ...sampling };
  }

  /** Throws if the request is over a limit that the page can check without uploading it. */
  check() {
    for (const [kind, { noun }] of Object.entries(MEDIA)) {
      const count = this.files.filter((file) => file.kind === kind).length;
      if (count > (this.target.model.max_media[kind] ?? 0)) {
        const has = `this request has ${counted(count, noun)}`;
        throw new TooMany(`${describeLimit(this.target, kind)}, and ${has}.`);
      }
    }
    const { size } = new Blob([JSON.stringify(this.fields)]);
    const limit = this.target.offer.max_body_bytes;
    if (size > limit) {
      const sizes = `${formatBytes(size)}, and the server takes ${formatBytes(limit)}`;
      throw new TooLarge(`The request would have ${sizes}.`);
    }
  }

  /** Returns the error that the request would get for its size, or null if none is foreseen. */
  async misfit(signal) {
    try {
      this.check();
      const { model, messages } = this.fields;
      const { count, max_model_len: limit } = await post("tokenize", { model, messages }, signal);
      if (count < limit) return null;
      const sizes = `${counted(count, "token")}, and the model's context is ${formatNumber(limit)}`;
      return new TooLong(`It takes ${sizes}.`);
    } catch (error) {
      if (signal.aborted) throw error;
      return isMisfit(error) ? error : null;
    }
  }
}

const isMisfit = (error) => [TooLong, TooLarge, TooMany].some((kind) => error instanceof kind);

/** Returns the cause of a misfit, and as `[label, history]` each way on that has room. */
async function findRoom(draft, error, signal) {
  const { history, settings, target } = draft;
  const own = await draft.withHistory([]).misfit(signal);
  if (own || !history.length) {
    const what = settings.system.trim() ? "This message and the system prompt do" : "This message does";
    const cause = `${what} not fit, even in a new conversation. ${(own ?? error).message}`;
    return { cause, ways: [] };
  }
  const hasFiles = history.some((turn) => turn.files.length);
  const smaller = [
    hasFiles && ["Forget the earlier files and send", history.map((turn) => ({ ...turn, files: [] }))],
    history.length > 1 && ["Forget the older half and send", history.slice(Math.ceil(history.length / 2))],
  ];
  const ways = [];
  for (const way of smaller.filter(Boolean)) {
    if (!(await draft.withHistory(way[1]).misfit(signal))) ways.push(way);
  }
  const context = counted(target.model.max_length, "token");
  const full = `The conversation is full: the model's context is ${context}.`;
  const earlier = hasFiles ? "Earlier images and other files" : "Earlier messages";
  const limit = error instanceof TooLong ? full : error.message;
  const cause = `${limit} ${earlier} count, since each request sends them again.`;
  return { cause, ways: [...ways, ["Send in a new conversation", []]] };
}
