// The top next-token candidates at the selected token.
for (const figure of document.querySelectorAll(".reading")) {
  const { pieces, next } = readFigureData(figure);
  const passage = figure.querySelector(".passage");
  const panel = figure.querySelector(".guesses");
  const spans = [...passage.querySelectorAll(".piece")];
  let current = 0;

  const createCandidateRow = ({ text, note, p, chance, rank, real }) => {
    const label = createElement("bdi", "", text, createElement("i", "muted", text && note ? " + " : "", note));
    const row = createElement("li", real ? "real" : "", createElement("small", "", rank.toLocaleString("en")), label, chance);
    row.style.setProperty("--share", `${100 * p}%`);
    return row;
  };

  const renderPrediction = ({ loss, guesses }, index, all) => {
    const which = all.length > 1 ? `Token ${index + 1} of ${all.length}: loss` : "Loss";
    const title = loss === null ? "Its guesses for the next token" : `${which} ${loss.toFixed(2)}`;
    return [createElement("p", "note", title), createElement("ol", "", ...guesses.map(createCandidateRow))];
  };

  const renderSelection = (index) => {
    spans[current].classList.remove("chosen");
    current = clampValue(index, 0, spans.length - 1);
    spans[current].classList.add("chosen");
    const { text, tokens } = pieces[current] ?? { text: "…", tokens: [next] };
    const before = pieces.slice(Math.max(0, current - 4), current).map((piece) => piece.text).join("");
    const heading = createElement("p", "context", createElement("span", "muted", before), createElement("b", "", text));
    const nothing = createElement("p", "note", "Nothing comes before the first token, so it is not predicted.");
    heading.dir = "auto";
    panel.replaceChildren(heading, ...(tokens.length ? tokens.flatMap(renderPrediction) : [nothing]));
  };

  addPointerListener(passage, (event) => {
    const index = spans.indexOf(event.target);
    if (index >= 0 && index !== current) renderSelection(index);
  });
  addArrowKeyListener(passage, (dx, dy) => renderSelection(current + dx + 10 * dy));
  renderSelection(Math.min(8, spans.length - 1));
}
