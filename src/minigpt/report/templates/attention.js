// A small map of every head, and a large one of the chosen head.
for (const figure of document.querySelectorAll(".attention")) {
  const { layers, heads, labels, weights } = readFigureData(figure);
  const [grid, gaze, map] = [".heads", ".gaze", ".map"].map((name) => figure.querySelector(name));
  const size = labels.length;
  const packed = atob(weights);
  const countTriangleCells = (rows) => (rows * (rows + 1)) / 2;
  const cells = labels.flatMap((_, row) => labels.slice(0, row + 1).map((_, column) => [row, column]));
  // Stored as the weight's square root, which is also used as the opacity.
  const getShade = (head, row, column) => packed.charCodeAt(head * countTriangleCells(size) + countTriangleCells(row) + column) / 255;
  const getHeadName = (head) => `Layer ${Math.floor(head / heads) + 1}, head ${(head % heads) + 1}`;
  let chosenHead = 0;
  let chosenRow = size - 1;

  const createThumbnail = (head) => {
    const canvas = Object.assign(createElement("canvas", ""), { width: size, height: size });
    const image = new ImageData(size, size);
    for (const [row, column] of cells) {
      image.data.set([47, 125, 225, 255 * getShade(head, row, column)], 4 * (row * size + column));
    }
    canvas.getContext("2d").putImageData(image, 0, 0);
    const button = Object.assign(createElement("button", "", canvas), { title: getHeadName(head) });
    button.addEventListener("click", () => renderSelection(head, chosenRow));
    return button;
  };
  const buttons = Array.from({ length: layers * heads }, (_, head) => createThumbnail(head));
  grid.style.setProperty("--heads", heads);
  grid.append(createElement("small", "", "head"), ...Array.from({ length: heads }, (_, n) => createElement("small", "", n + 1)));
  for (let layer = 0; layer < layers; layer++) {
    grid.append(createElement("small", "", `layer ${layer + 1}`), ...buttons.slice(layer * heads, (layer + 1) * heads));
  }

  const CELL = 12;
  const appendSvgElement = (tag, attributes, text = "") => {
    const node = document.createElementNS(map.namespaceURI, tag);
    for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
    node.textContent = text;
    return map.appendChild(node);
  };
  map.setAttribute("viewBox", `-1 -1 ${Math.max(size, 16) * CELL + 70} ${size * CELL + 4}`);
  const squares = cells.map(([row, column]) =>
    appendSvgElement("rect", { class: "cell", x: column * CELL, y: row * CELL, width: CELL - 1, height: CELL - 1, rx: 1.5 }),
  );
  // On the diagonal, one label names both a row and a column.
  labels.forEach((label, n) => appendSvgElement("text", { x: (n + 1) * CELL + 3, y: n * CELL + 9 }, label.trim() || "␣"));
  const frame = appendSvgElement("rect", { class: "frame", x: -0.5, height: CELL, rx: 2 });

  const renderSelection = (head, row) => {
    [chosenHead, chosenRow] = [head, clampValue(row, 0, size - 1)];
    buttons.forEach((button, n) => {
      button.setAttribute("aria-pressed", n === head);
      button.tabIndex = n === head ? 0 : -1;
    });
    squares.forEach((square, n) => square.setAttribute("fill-opacity", 0.04 + 0.96 * getShade(head, ...cells[n])));
    frame.setAttribute("y", chosenRow * CELL - 0.5);
    frame.setAttribute("width", (chosenRow + 1) * CELL);

    const shades = labels.slice(0, chosenRow + 1).map((_, column) => getShade(head, chosenRow, column));
    const seen = shades.map((each, column) => {
      const span = createElement("span", column === chosenRow ? "piece chosen" : "piece", labels[column]);
      span.style.setProperty("--share", `${70 * each}%`);
      return span;
    });
    const most = Math.max(...shades);
    const quoteLabel = (n) => `“${labels[n].trim() || "␣"}”`;
    const words = `${quoteLabel(chosenRow)} gives most weight, ${Math.round(100 * most ** 2)}%, to ${quoteLabel(shades.indexOf(most))}.`;
    const passage = Object.assign(createElement("p", "passage", ...seen), { dir: "auto" });
    gaze.replaceChildren(createElement("h3", "", getHeadName(head)), passage, createElement("p", "note", words));
  };

  addPointerListener(map, (event) => {
    const { y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(map.getScreenCTM().inverse());
    if (Math.floor(y / CELL) !== chosenRow) renderSelection(chosenHead, Math.floor(y / CELL));
  });
  addArrowKeyListener(map, (dx, dy) => renderSelection(chosenHead, chosenRow + dx + dy));
  addArrowKeyListener(grid, (dx, dy) => {
    const layer = clampValue(Math.floor(chosenHead / heads) + dy, 0, layers - 1);
    renderSelection(layer * heads + clampValue((chosenHead % heads) + dx, 0, heads - 1), chosenRow);
    buttons[chosenHead].focus();
  });

  // Begin with the head whose attention is sharpest: it is the easiest to read.
  const sharpness = buttons.map((_, head) => cells.reduce((sum, cell) => sum + getShade(head, ...cell) ** 4, 0));
  renderSelection(sharpness.indexOf(Math.max(...sharpness)), chosenRow);
}
