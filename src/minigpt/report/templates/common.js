"use strict";

/** Strings among `children` become text nodes, so nothing from a corpus is ever parsed as HTML. */
function createElement(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function readFigureData(figure) {
  return JSON.parse(figure.querySelector(":scope > script").textContent);
}

function clampValue(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

/** Call `move(dx, dy)` for the arrow keys. Home and End move to the first and last position. */
function addArrowKeyListener(node, move) {
  const moves = {
    ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1],
    Home: [-Infinity, 0], End: [Infinity, 0],
  };
  node.addEventListener("keydown", (event) => {
    if (!(event.key in moves) || event.altKey || event.metaKey) return;
    event.preventDefault();
    move(...moves[event.key]);
  });
}

/** A mouse points by moving, a finger by touching. */
function addPointerListener(node, point) {
  node.addEventListener("pointermove", point);
  node.addEventListener("pointerdown", point);
}
