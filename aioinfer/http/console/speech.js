// Transcribing a file, or a recording from the microphone.

const MICROPHONE_PROBLEMS = {
  NotAllowedError: "The browser may not use the microphone. Allow that in the site's settings.",
  NotFoundError: "The browser finds no microphone.",
};

function formatTime(seconds) {
  return `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
}

class Speech extends Panel {
  /** Ends the recording that is under way, if there is one, and has it transcribed. */
  #finish = null;

  constructor(bench) {
    super(bench, "speech");
    byId("choose").addEventListener("click", () => bench.pickFiles("audio/*,video/*", false));
    // Stop would discard a recording, so the same button finishes it first.
    this.submit.addEventListener("click", (event) => {
      if (!this.#finish || event.defaultPrevented) return;
      event.preventDefault();
      this.#finish();
    });
  }

  open() {
    return ["Transcribe speech", "Record from the microphone, or upload or drop an audio or video file."];
  }

  setTarget(target) {
    super.setTarget(target);
    if (!target && this.#finish) this.running.abort(); // no microphone stays on out of sight
  }

  showButton() {
    super.showButton();
    if (this.#finish) setText(this.submit, "Transcribe");
    byId("choose").disabled = !this.target || Boolean(this.running);
    byId("recording").hidden = !this.#finish;
  }

  clear() {
    for (const player of this.log.querySelectorAll("audio")) URL.revokeObjectURL(player.src);
    setText(byId("speech-problem"), "");
    super.clear();
  }

  async receive(files) {
    for (const file of files) {
      if (this.running || !this.target) return;
      await this.#transcribe(file);
    }
  }

  async send() {
    let file = null;
    setText(byId("speech-problem"), "");
    const failure = await this.run(async (signal) => (file = await this.#record(signal)));
    if (!failure) this.receive([file]);
    else if (failure.name !== "AbortError") {
      setText(byId("speech-problem"), MICROPHONE_PROBLEMS[failure.name] ?? failure.message);
    }
  }

  async #record(signal) {
    if (!navigator.mediaDevices) {
      throw new Error("A browser records only over HTTPS or from localhost. Upload a file instead.");
    }
    const microphone = await navigator.mediaDevices.getUserMedia({ audio: true });
    try {
      signal.throwIfAborted();
      const recorder = new MediaRecorder(microphone);
      const chunks = [];
      const startedAt = performance.now();
      const showTime = () => setText(byId("recorded"), formatTime((performance.now() - startedAt) / 1000));
      recorder.ondataavailable = ({ data }) => {
        chunks.push(data);
        showTime();
      };
      this.#finish = () => recorder.stop();
      signal.onabort = this.#finish;
      recorder.start(250);
      showTime();
      this.showButton();
      await new Promise((resolve) => (recorder.onstop = resolve));
      signal.throwIfAborted();
      return new File(chunks, "Recording", { type: chunks[0]?.type });
    } finally {
      this.#finish = null;
      for (const track of microphone.getTracks()) track.stop();
    }
  }

  #transcribe(file) {
    const { name, offer } = this.target;
    const player = Object.assign(element("audio", ""), { src: URL.createObjectURL(file), controls: true });
    player.addEventListener("error", () => (player.hidden = true));
    setText(byId("speech-problem"), "");
    const asked = element("p", "asked", element("span", "file", file.name), player);
    return this.ask(asked, async (reply, signal) => {
      if (file.size > offer.max_audio_bytes) {
        const limit = formatBytes(offer.max_audio_bytes);
        throw new Error(`The file has ${formatBytes(file.size)}, and the server takes ${limit}.`);
      }
      const form = new FormData();
      const fields = { model: name, language: byId("language").value.trim(), file };
      for (const [field, value] of Object.entries(fields)) form.append(field, value);
      form.append("response_format", "verbose_json");
      const { segments, language, duration } = await post("v1/audio/transcriptions", form, signal);
      const row = ({ start, text }) => {
        const play = () => Object.assign(player, { currentTime: start }).play().catch(() => {});
        return element("li", "", button("time", play, formatTime(start)), element("span", "", text.trim()));
      };
      if (segments.length) reply.show(element("ol", "segments", ...segments.map(row)));
      else reply.show(element("p", "", "No speech was heard."));
      return [segments.length && language, `${formatSeconds(duration)} of audio`];
    });
  }
}
