// Making and finding elements, and writing figures. Strings only ever enter the page as text.

const byId = (id) => document.getElementById(id);

/** Children that are false, null or empty are left out. */
function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.filter(Boolean));
  return made;
}

function button(className, onClick, ...children) {
  const made = Object.assign(element("button", className, ...children), { type: "button" });
  made.addEventListener("click", onClick);
  return made;
}

/** A bar with one segment for each share of its length. */
function bar(...shares) {
  const segments = shares.map(() => element("span", ""));
  segments.forEach((segment, index) => (segment.style.width = `${100 * shares[index]}%`));
  return element("span", "bar", ...segments);
}

function onSubmit(id, action) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

/** Writing the same text again would undo a selection, and a screen reader would repeat it. */
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Replaces the children only if they differ, since that loses the focus and a click under way. */
function setChildren(node, children) {
  const isSame = (child, index) => child.isEqualNode(node.children[index]);
  if (children.length !== node.children.length || !children.every(isSame)) {
    node.replaceChildren(...children);
  }
}

function formatNumber(value) {
  return value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

const formatCompact = (value) => value.toLocaleString("en", { notation: "compact" });

const counted = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

function formatShare(share) {
  return share > 0 && share < 0.001 ? "<0.1%" : `${formatNumber(share * 100)}%`;
}

function formatSeconds(value) {
  return value < 1 ? `${formatNumber(value * 1000)} ms` : `${formatNumber(value)} s`;
}

function formatBytes(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${formatNumber(bytes / 1024 ** power)} ${["bytes", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
