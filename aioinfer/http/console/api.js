// Requests to the server that sent this page.

// Only the page's own address shows a proxy's prefix, and it may lack its last slash.
const BASE = location.origin + location.pathname.replace(/\/?$/, "/");
const TIMEOUT_MS = 5000;
const RECONNECT_MS = 3000;

class KeyRefused extends Error {}
class TooLong extends Error {}
class TooLarge extends Error {}

/** The key survives a reload, but not the tab. A browser that blocks storage throws on any use. */
const apiKey = {
  value: "",
  recall() {
    try {
      this.value = sessionStorage.getItem(BASE) ?? "";
    } catch {}
  },
  keep(value) {
    this.value = value;
    try {
      sessionStorage.setItem(BASE, value);
    } catch {}
  },
};

/** Sends the API key, if there is one, and returns the response whatever its status is. */
function fetchWithKey(path, options = { signal: AbortSignal.timeout(TIMEOUT_MS) }) {
  // A header holds bytes. X-Api-Key leaves Authorization free for a proxy with its own login.
  const key = String.fromCharCode(...new TextEncoder().encode(apiKey.value));
  const headers = key ? { "X-Api-Key": key } : {};
  if (typeof options.body === "string") headers["Content-Type"] = "application/json";
  return fetch(BASE + path, { cache: "no-store", headers, ...options });
}

/** Like `fetchWithKey`, but throws unless the request succeeds. */
async function call(path, options) {
  const response = await fetchWithKey(path, options);
  if (response.ok) return response;
  if (response.status === 401) throw new KeyRefused("The server needs a valid API key.");
  if (response.status === 413) {
    throw new TooLarge("The request is larger than the server, or a proxy before it, accepts.");
  }
  const body = await response.json().catch(() => null); // a proxy's errors are not JSON
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw body?.error?.code === "context_length_exceeded" ? new TooLong(message) : new Error(message);
}

/** Posts JSON or a form, and returns the reply's JSON. */
async function post(path, fields, signal) {
  const body = fields instanceof FormData ? fields : JSON.stringify(fields);
  return (await call(path, { method: "POST", body, signal })).json();
}

/** The text to show for a failed request. `fetch` throws a TypeError if it gets no response. */
const explain = (error) => (error instanceof TypeError ? "The connection failed." : error.message);

/** Yields the data of each server-sent event in a response. */
async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: ")) yield line.slice("data: ".length);
    }
  }
}

/** Posts a completion request, and yields each chunk of its stream. */
async function* stream(path, fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
  for await (const data of readEvents(await call(path, { method: "POST", body, signal }))) {
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
  throw new Error("The connection closed before the reply ended.");
}

/**
 * Calls `onHealth` whenever the server's health changes. A browser has only six connections to a
 * server, so the newest tab listens and passes the events on to the others. An EventSource cannot
 * send the API key, without which the events lack the diagnosis of a fault.
 *
 * Returns a function that reconnects if the API key has changed.
 */
function listenForHealth(onHealth) {
  const tabs = new BroadcastChannel(BASE);
  const age = Date.now() + Math.random();
  let listener = null;
  let keyInUse = apiKey.value;
  const stop = () => {
    listener?.abort();
    listener = null;
  };
  const listen = async () => {
    stop();
    listener = new AbortController();
    keyInUse = apiKey.value;
    tabs.postMessage({ listener: age });
    const { signal } = listener;
    while (!signal.aborted) {
      try {
        for await (const data of readEvents(await call("console.events", { signal }))) {
          tabs.postMessage({ health: data });
          onHealth(JSON.parse(data));
        }
      } catch {} // the server is gone for now, or a proxy refused the connection
      await new Promise((resolve) => setTimeout(resolve, RECONNECT_MS));
    }
  };
  tabs.onmessage = ({ data }) => {
    if (data.health) onHealth(JSON.parse(data.health));
    else if (data.left) listen();
    else if (data.listener > age) stop();
  };
  addEventListener("pageshow", listen);
  addEventListener("pagehide", () => {
    if (listener) tabs.postMessage({ left: true });
    stop();
  });
  return () => listener && keyInUse !== apiKey.value && listen();
}
