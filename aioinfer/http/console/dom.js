// Making and finding elements. Strings only ever enter the page as text.

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

/** Writing the same text again would undo a selection, and a screen reader would repeat it. */
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

function formatNumber(value) {
  return value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

function formatSeconds(value) {
  return value < 1 ? `${formatNumber(value * 1000)} ms` : `${formatNumber(value)} s`;
}
