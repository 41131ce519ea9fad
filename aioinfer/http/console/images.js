// The images that wait beside the message, as data URLs.

const IMAGE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];

const thumbnail = (url) => Object.assign(element("img", ""), { src: url, alt: "Attached image" });

class Attachments {
  urls = [];
  #limit = 0;

  constructor() {
    const picker = byId("picker");
    picker.accept = IMAGE_TYPES.join();
    byId("attach").addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      this.#read([...picker.files]);
      picker.value = "";
    });
    const onTransfer = (event) => {
      const { files, types } = event.clipboardData ?? event.dataTransfer;
      if (!files.length || types.includes("text/plain")) return; // copied cells include a picture
      event.preventDefault();
      this.#read([...files]);
    };
    byId("prompt").addEventListener("paste", onTransfer);
    addEventListener("drop", onTransfer);
    addEventListener("dragover", (event) => event.preventDefault());
  }

  /** Sets how many images one request may have. */
  allow(limit) {
    this.#limit = limit;
    byId("attach").hidden = !limit;
  }

  show(urls) {
    this.urls = urls;
    const button = (url, index) => {
      const remove = element("button", "", thumbnail(url));
      Object.assign(remove, { type: "button", title: "Remove", ariaLabel: "Remove this image" });
      remove.addEventListener("click", () => this.show(this.urls.toSpliced(index, 1)));
      return remove;
    };
    byId("attached").replaceChildren(...urls.map(button));
    setText(byId("attach-problem"), "");
  }

  async #read(files) {
    let problem = "";
    for (const file of files) {
      if (!this.#limit) problem = "This model is served for text alone.";
      else if (!IMAGE_TYPES.includes(file.type)) problem = `${file.name} is no PNG, JPEG, WebP or GIF.`;
      else if (this.urls.length >= this.#limit) problem = `A request has room for ${this.#limit}.`;
      else {
        const reader = new FileReader();
        reader.readAsDataURL(file);
        await new Promise((resolve) => (reader.onloadend = resolve));
        if (reader.error) problem = `${file.name} cannot be read.`;
        else this.show([...this.urls, reader.result]);
      }
    }
    setText(byId("attach-problem"), problem);
  }
}
