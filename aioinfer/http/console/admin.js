// Loading and removing models, for an administrator.

/** Changes wait for a load, which may take long, so they have no deadline. */
function changeModel(method, name, flags) {
  const body = flags && JSON.stringify(flags);
  return call(`v1/models/${encodeURIComponent(name)}`, { method, body });
}

function removeButton(name) {
  const remove = async () => {
    if (!confirm(`Remove ${name} from the server? Its running requests will finish.`)) return;
    setText(byId("models-problem"), "");
    await changeModel("DELETE", name).catch((error) => setText(byId("models-problem"), explain(error)));
  };
  return Object.assign(button("remove", remove, "×"), { ariaLabel: `Remove ${name}`, title: "Remove" });
}

function readFlags() {
  let flags = null;
  try {
    flags = JSON.parse(byId("load-flags").value.trim() || "{}");
  } catch {}
  if (flags?.constructor !== Object) {
    throw new Error('The flags must be a JSON object, such as {"max-model-len": 4096}.');
  }
  const model = byId("load-source").value.trim();
  return { model, "on-demand": byId("load-on-demand").checked, ...flags };
}

function listenForLoads(bench) {
  const submit = byId("load").querySelector(".primary");
  byId("open-load").addEventListener("click", () => byId("load-dialog").showModal());
  byId("close-load").addEventListener("click", () => byId("load-dialog").close());
  onSubmit("load", async () => {
    const name = byId("load-name").value.trim() || byId("load-source").value.trim();
    const isTaken = bench.offer?.models.some((model) => model.names.includes(name));
    if (isTaken && !confirm(`Replace the model that is served as ${name}?`)) return;
    setText(byId("load-problem"), "");
    submit.disabled = true;
    setText(submit, "Loading…");
    try {
      await changeModel("PUT", name, readFlags());
      byId("load").reset();
      await bench.refresh();
      if (byId("load-dialog").open) bench.choose(name);
      byId("load-dialog").close();
    } catch (error) {
      setText(byId("load-problem"), explain(error));
      if (!byId("load-dialog").open) byId("load-dialog").showModal();
    }
    submit.disabled = false;
    setText(submit, "Load");
  });
}
