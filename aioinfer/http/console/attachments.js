// The images, videos and audio that wait beside a message. Each is `{kind, name, url}`.

const MEDIA = {
  image: { noun: "image", types: "image/png,image/jpeg,image/webp,image/gif" },
  video: { noun: "video", types: "video/*" },
  audio: { noun: "audio clip", types: "audio/*" },
};

/** An image's thumbnail, or the file's name if the browser cannot show it. */
function preview({ kind, name, url }) {
  if (kind !== "image") return element("span", "file", name);
  const image = Object.assign(element("img", ""), { src: url, alt: name });
  image.addEventListener("error", () => image.replaceWith(element("span", "file", name)));
  return image;
}

function describeLimit({ name, model }, kind) {
  const limit = model.max_media[kind];
  const { noun } = MEDIA[kind];
  return `${name} takes ${limit ? `at most ${counted(limit, noun)} at once` : `no ${noun}s`}`;
}

function readAsUrl(file) {
  const reader = new FileReader();
  reader.readAsDataURL(file);
  return new Promise((resolve) => (reader.onloadend = () => resolve(reader.result)));
}

class Attachments {
  files = [];
  #timesCleared = 0;

  show(files) {
    this.files = files;
    const chip = (file) => {
      const remove = button("", () => this.show(this.files.filter((each) => each !== file)), "×");
      remove.ariaLabel = `Remove ${file.name}`;
      return element("li", "", preview(file), remove);
    };
    byId("attached").replaceChildren(...files.map(chip));
    setText(byId("attach-problem"), "");
  }

  /** Also drops the files that are still being read. */
  clear() {
    this.#timesCleared++;
    this.show([]);
  }

  async add(files, target) {
    const timesCleared = this.#timesCleared;
    const problems = [];
    for (const file of files) {
      const kind = file.type.split("/")[0];
      const problem = this.#refusal(file, kind, target);
      const url = problem ? null : await readAsUrl(file);
      if (timesCleared !== this.#timesCleared) return;
      if (url) this.show([...this.files, { kind, name: file.name, url }]);
      else problems.push(`${file.name} was not attached: ${problem ?? "it cannot be read"}.`);
    }
    setText(byId("attach-problem"), problems.join("\n"));
  }

  #refusal(file, kind, target) {
    if (!Object.hasOwn(MEDIA, kind)) return "it is no image, video or audio";
    const count = this.files.filter((each) => each.kind === kind).length;
    if (count >= (target.model.max_media[kind] ?? 0)) return describeLimit(target, kind);
    if (kind === "image" && !MEDIA.image.types.split(",").includes(file.type)) {
      return "it is no PNG, JPEG, WebP or GIF";
    }
    const limit = target.offer.max_body_bytes * 0.75; // base64 takes four bytes for three
    if (file.size <= limit) return null;
    return `it has ${formatBytes(file.size)}, and a request has room for ${formatBytes(limit)}`;
  }
}
