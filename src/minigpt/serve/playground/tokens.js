// Text as spans that are coloured by probability, and the panel of a span's alternatives.
// Model output only ever becomes a text node.

const panel = document.getElementById("alternatives");
const tokensBySpan = new WeakMap();
let selectedSpan = null;

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// A piece has several tokens if a character is split between them.
export function createSpan(piece) {
  const span = createElement("span", { className: "token" }, piece.text);
  const logProb = piece.tokens.reduce((total, token) => total + token.logProb, 0);
  span.style.setProperty("--surprisal", Math.min(1, -logProb / 7).toFixed(2));
  tokensBySpan.set(span, piece.tokens);
  return span;
}

export function createPassage(prefix, pieces) {
  const passage = createElement("div", { className: "passage", dir: "auto", tabIndex: 0 });
  passage.append(createElement("span", { className: "prefix" }, prefix), ...pieces.map(createSpan));
  passage.addEventListener("click", (event) => selectSpan(getSelection().isCollapsed && event.target.closest(".token")));
  passage.addEventListener("blur", () => selectSpan(null));
  passage.addEventListener("keydown", (event) => {
    const spans = [...passage.querySelectorAll(".token")];
    const index = spans.indexOf(selectedSpan);
    const target = { ArrowRight: index + 1, ArrowLeft: index - 1, Home: 0, End: spans.length - 1 }[event.key];
    if (!spans[target]) return;
    event.preventDefault();
    spans[target].scrollIntoView({ block: "nearest" });
    selectSpan(spans[target]);
  });
  return passage;
}

export function selectSpan(span) {
  selectedSpan?.classList.remove("selected");
  selectedSpan = span || null;
  panel.hidden = !span;
  if (!span) return;
  span.classList.add("selected");
  panel.replaceChildren(...tokensBySpan.get(span).map(createTable));
  positionPanel();
}

export function positionPanel() {
  if (!selectedSpan) return;
  const box = selectedSpan.getBoundingClientRect();
  const fitsBelow = box.bottom + panel.offsetHeight + 14 < innerHeight;
  panel.style.left = `${Math.max(8, Math.min(box.left, innerWidth - panel.offsetWidth - 8))}px`;
  panel.style.top = `${fitsBelow ? box.bottom + 6 : Math.max(8, box.top - panel.offsetHeight - 6)}px`;
}

function createTable(token) {
  const rows = new Map([...token.alternatives, [token.text, token.logProb]]);
  const createRow = ([text, logProb]) => {
    const percent = 100 * Math.exp(logProb);
    const label = text.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥");
    const row = createElement(
      "div",
      { className: text === token.text ? "row chosen" : "row" },
      createElement("bdi", {}, label),
      createElement("span", {}, `${percent < 0.1 ? percent.toPrecision(1) : percent.toFixed(1)}%`),
    );
    row.style.setProperty("--share", `${percent}%`);
    return row;
  };
  return createElement("div", {}, ...[...rows].map(createRow));
}
