// Requests to the server that sent this page.

// Only the page's own address shows a proxy's prefix, and it may lack its last slash.
const BASE = location.origin + location.pathname.replace(/\/?$/, "/");
const PATIENCE_MS = 5000;

class KeyRefused extends Error {}
class TooLong extends Error {}

/** It outlives a reload but not the tab. A browser that blocks storage throws on any use of it. */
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

/** For the routes that need no key. */
function peek(path) {
  return fetch(BASE + path, { cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
}

async function call(path, options = { signal: AbortSignal.timeout(PATIENCE_MS) }) {
  // A header holds bytes. This one leaves Authorization to a proxy with a login of its own.
  const key = String.fromCharCode(...new TextEncoder().encode(apiKey.value));
  const headers = { "Content-Type": "application/json", ...(key && { "X-Api-Key": key }) };
  const response = await fetch(BASE + path, { cache: "no-store", headers, ...options });
  if (response.ok) return response;
  if (response.status === 401) throw new KeyRefused("The server needs a valid API key.");
  const body = await response.json().catch(() => null); // a proxy's errors are not JSON
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw body?.error?.code === "context_length_exceeded" ? new TooLong(message) : new Error(message);
}

/** Yields the JSON of each server-sent event. */
async function* stream(path, fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
  const response = await call(path, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply ended.");
}

/**
 * What the server says of its health, unasked. A browser has only six connections to it, so the
 * newest tab listens for all. Returns a function that mends the connection if a proxy has refused it.
 */
function listenForHealth(onHealth) {
  const tabs = new BroadcastChannel(BASE);
  const age = Date.now() + Math.random();
  let source = null;
  const listen = () => {
    source?.close();
    source = new EventSource(`${BASE}console.events`);
    source.onmessage = ({ data }) => {
      tabs.postMessage({ health: data });
      onHealth(JSON.parse(data));
    };
    tabs.postMessage({ listener: age });
  };
  tabs.onmessage = ({ data }) => {
    if (data.health) onHealth(JSON.parse(data.health));
    else if (data.left) listen();
    else if (data.listener > age) source = source?.close();
  };
  addEventListener("pageshow", listen);
  addEventListener("pagehide", () => {
    if (source) tabs.postMessage({ left: true });
    source = source?.close();
  });
  return () => source?.readyState === EventSource.CLOSED && listen();
}
