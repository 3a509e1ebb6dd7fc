// A tooltip with the values under the pointer.
for (const figure of document.querySelectorAll(".chart")) {
  const { name, end, lines } = readFigureData(figure);
  const plot = figure.querySelector(".plot");
  const xValues = [...new Set(lines.flatMap((line) => line.points.map(([x]) => x)))].sort((a, b) => a - b);
  const readout = createElement("div", "readout card");
  const cursor = createElement("div", "cursor", readout);
  readout.setAttribute("aria-live", "polite");
  cursor.hidden = true;
  plot.append(cursor);
  let current = xValues.length - 1;

  const findNearestIndex = (xs, x) => xs.reduce((best, each, i) => (Math.abs(each - x) < Math.abs(xs[best] - x) ? i : best), 0);
  const formatX = (x) => x.toLocaleString("en", { maximumFractionDigits: 2 });

  const renderSelection = (index) => {
    current = clampValue(index, 0, xValues.length - 1);
    const x = xValues[current];
    const values = lines.map(({ label, style, points }) => {
      const [at, y] = points[findNearestIndex(points.map(([each]) => each), x)];
      const value = y.toLocaleString("en", { maximumSignificantDigits: 4, notation: y > 1e9 ? "scientific" : "standard" });
      const where = createElement("span", "muted", ` ${label}`, at === x ? "" : ` at ${formatX(at)}`);
      return createElement("div", style, createElement("b", "", value), where);
    });
    readout.replaceChildren(createElement("div", "", `${name} ${formatX(x)}`), ...values);
    cursor.hidden = false;
    const left = (x / end) * plot.clientWidth;
    const beside = left > plot.clientWidth / 2 ? -readout.offsetWidth - 10 : 10;
    cursor.style.left = `${left}px`;
    readout.style.left = `${clampValue(beside, -left - 40, plot.clientWidth - left - readout.offsetWidth)}px`;
  };

  addPointerListener(plot, (event) => {
    const box = plot.getBoundingClientRect();
    renderSelection(findNearestIndex(xValues, ((event.clientX - box.left) / box.width) * end));
  });
  addArrowKeyListener(plot, (dx, dy) => renderSelection(current + dx - 20 * dy));
  plot.addEventListener("focus", () => renderSelection(current));
  plot.addEventListener("blur", () => (cursor.hidden = true));
  plot.addEventListener("pointerleave", (event) => (cursor.hidden = event.pointerType === "mouse"));
}
