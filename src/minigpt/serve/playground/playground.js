// The page's state and controls. A turn is {prompt, replies}, with a reply for each model that is compared.

import { listModels, streamCompletion } from "./client.js";
import { createElement, createPassage, createSpan, positionPanel, selectSpan } from "./tokens.js";

const STORAGE_KEY = "minigpt-playground-1";
const NUMERIC_SETTINGS = ["temperature", "top_p", "repetition_penalty", "max_tokens", "top_k", "seed"];
const DEFAULT_SETTINGS = {
  model: "", comparison: "", system: "", colours: true,
  temperature: "0.8", top_p: "1", repetition_penalty: "1", max_tokens: "256", top_k: "", seed: "",
};
const TEXTS = {
  chat: ["Ask something", "Enter sends, and Shift+Enter starts a new line.", "Message", "Send"],
  completion: ["Start a text", "The model continues what you write. An empty prompt starts a document.", "Once upon a time", "Continue"],
};

const getElement = (id) => document.getElementById(id);
const [form, input, scroller, turnList] = ["settings", "input", "scroller", "turns"].map(getElement);
const state = { mode: null, turns: { chat: [], completion: [] }, settings: DEFAULT_SETTINGS, ...loadState() };
let models = [];
let controller = null; // set while replies are streaming

function loadState() {
  try {
    return JSON.parse(localStorage.getItem(STORAGE_KEY));
  } catch {
    return null;
  }
}

function saveState() {
  // If the storage quota is exceeded, the text is kept without its probabilities.
  for (const replacer of [null, (key, value) => (key === "tokens" ? [] : value)]) {
    try {
      return localStorage.setItem(STORAGE_KEY, JSON.stringify(state, replacer));
    } catch {}
  }
}

const getTurns = () => state.turns[state.mode];
const getText = (reply) => reply.pieces.map((piece) => piece.text).join("");

function buildBody(model, column) {
  const { settings } = state;
  const given = NUMERIC_SETTINGS.filter((name) => settings[name] !== "");
  const body = { model, ...Object.fromEntries(given.map((name) => [name, Number(settings[name])])) };
  if (state.mode === "completion") return { ...body, prompt: getTurns().at(-1).prompt };
  const messages = settings.system.trim() ? [{ role: "system", content: settings.system }] : [];
  for (const turn of getTurns()) {
    const text = getText(turn.replies[column] ?? turn.replies[0]); // each column has its own history
    if (text || turn === getTurns().at(-1)) messages.push({ role: "user", content: turn.prompt });
    if (text) messages.push({ role: "assistant", content: text });
  }
  return { ...body, messages };
}

// Replaces turn `index`, and the turns after it, by `prompt` and its new replies.
async function generateTurn(index, prompt) {
  const names = [state.settings.model, state.settings.comparison].filter(Boolean);
  const replies = names.map((model) => ({ model, pieces: [], note: "Stopped" }));
  getTurns().splice(index, Infinity, { prompt, replies });
  controller = new AbortController();
  renderPage();
  scroller.scrollTop = scroller.scrollHeight;
  const passages = turnList.lastChild.querySelectorAll(".passage");
  await Promise.all(replies.map((reply, column) => streamReply(reply, buildBody(reply.model, column), passages[column])));
  controller = null;
  keepScrolledToEnd(renderPage);
  getElement("status").textContent = replies.map((reply) => reply.error ?? getText(reply)).join("\n");
}

async function streamReply(reply, body, passage) {
  let [tokens, tokenCount, startTime] = [[], 0, null];
  const unrendered = new DocumentFragment(); // appended once a frame, since each append needs a layout
  try {
    for await (const chunk of streamCompletion(body, controller.signal)) {
      startTime ??= performance.now();
      tokenCount += chunk.tokens.length;
      tokens.push(...chunk.tokens);
      if (chunk.text) {
        const piece = { text: chunk.text, tokens: tokens.splice(0) };
        reply.pieces.push(piece);
        if (!unrendered.firstChild) requestAnimationFrame(() => keepScrolledToEnd(() => passage.append(unrendered)));
        unrendered.append(createSpan(piece));
      }
      if (chunk.finish) {
        const rate = Math.round((1000 * (tokenCount - 1)) / Math.max(1, performance.now() - startTime));
        const parts = [`${tokenCount} tokens`, tokenCount > 7 && `${rate} a second`, chunk.finish === "length" && "token limit"];
        reply.note = parts.filter(Boolean).join(" · ");
      }
    }
  } catch (error) {
    if (error.name !== "AbortError") Object.assign(reply, { error: error.message, note: "" });
  }
}

function keepScrolledToEnd(change) {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
  change();
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

function createButton(label, onclick, className = "quiet") {
  return createElement("button", { type: "button", className, onclick, disabled: Boolean(controller) }, label);
}

function createEditor(index, prompt) {
  const field = createElement("textarea", { value: prompt, dir: "auto", ariaLabel: "Edit your text" });
  const submitEdit = () => (generateTurn(index, field.value), input.focus());
  const cancelEdit = () => (renderPage(), input.focus());
  field.addEventListener("keydown", (event) => (event.key === "Escape" ? cancelEdit() : handleEnter(event, submitEdit)));
  queueMicrotask(() => field.focus());
  const buttons = [createButton("Cancel", cancelEdit, ""), createButton("Save", submitEdit, "primary")];
  return createElement("div", { className: "editor" }, field, ...buttons);
}

function createTurn({ prompt, replies }, index) {
  const isStreaming = controller && index === getTurns().length - 1;
  const isChat = state.mode === "chat";
  const createReply = (reply) =>
    createElement(
      "article",
      { className: "reply", ariaBusy: isStreaming ? "true" : null },
      createElement("h3", {}, createElement("bdi", {}, reply.model), createElement("small", {}, isStreaming ? "" : reply.note)),
      createPassage(isChat ? "" : prompt, reply.pieces),
      reply.error ? createElement("p", { className: "error" }, reply.error) : "",
    );
  const head = createElement("div", {}, isChat ? createElement("p", { className: "prompt", dir: "auto" }, prompt) : "");
  const actions = createElement(
    "div",
    { className: "actions" },
    createButton("Edit", () => head.replaceChildren(createEditor(index, prompt))),
    createButton("Regenerate", () => (generateTurn(index, prompt), input.focus())),
  );
  return createElement("li", {}, head, createElement("div", { className: "replies" }, ...replies.map(createReply)), actions);
}

function renderPage() {
  const [title, hint, placeholder, verb] = TEXTS[state.mode];
  selectSpan(null);
  turnList.replaceChildren(...getTurns().map(createTurn));
  getElement("empty").hidden = getTurns().length > 0;
  getElement("empty").replaceChildren(createElement("h2", {}, title), createElement("p", {}, hint));
  getElement("send").textContent = controller ? "Stop" : verb;
  getElement("clear").disabled = Boolean(controller) || !getTurns().length;
  getElement("system-field").hidden = state.mode !== "chat";
  input.placeholder = placeholder;
  for (const radio of document.getElementsByName("mode")) {
    Object.assign(radio, { checked: radio.value === state.mode, disabled: Boolean(controller) });
  }
  saveState();
}

function applySettings() {
  for (const name of Object.keys(DEFAULT_SETTINGS)) {
    const field = form.elements[name];
    state.settings[name] = field.type === "checkbox" ? field.checked : field.value;
    if (field.type === "range") field.previousElementSibling.value = field.value;
  }
  document.body.classList.toggle("colours", state.settings.colours);
  saveState();
}

function handleEnter(event, action) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!controller) action();
}

function sendInput() {
  if (state.mode === "chat" && !input.value.trim()) return;
  generateTurn(getTurns().length, input.value);
  input.value = "";
}

async function connectToServer() {
  try {
    models = await listModels();
  } catch (error) {
    Object.assign(getElement("login"), { hidden: false }).elements.key.focus();
    getElement("login").elements.key.setCustomValidity(sessionStorage.getItem("apiKey") ? error.message : "");
    return void (sessionStorage.getItem("apiKey") && getElement("login").reportValidity());
  }
  getElement("login").hidden = true;
  const createOptions = () => models.map(({ id }) => new Option(id, id));
  form.elements.model.replaceChildren(...createOptions());
  form.elements.comparison.replaceChildren(new Option("None", ""), ...createOptions());
  for (const [name, value] of Object.entries(state.settings)) {
    form.elements[name][name === "colours" ? "checked" : "value"] = value;
  }
  for (const select of form.querySelectorAll("select")) select.selectedIndex = Math.max(0, select.selectedIndex);
  if (!state.mode || !models.some((model) => model.chat)) state.mode = models[0].chat ? "chat" : "completion";
  document.body.classList.add("connected");
  applySettings();
  renderPage();
  scroller.scrollTop = scroller.scrollHeight;
  input.focus();
}

function addSubmitHandler(id, handler) {
  getElement(id).addEventListener("submit", (event) => (event.preventDefault(), handler(event.target)));
}

addSubmitHandler("settings", () => {});
addSubmitHandler("composer", () => (controller ? controller.abort() : sendInput()));
addSubmitHandler("login", (login) => (sessionStorage.setItem("apiKey", login.elements.key.value), connectToServer()));
getElement("login").addEventListener("input", (event) => event.target.setCustomValidity(""));
form.addEventListener("input", applySettings);
input.addEventListener("keydown", (event) => handleEnter(event, sendInput));
scroller.addEventListener("scroll", positionPanel);
getElement("clear").addEventListener("click", () => (getTurns().splice(0), renderPage(), input.focus()));
getElement("toggle-settings").addEventListener("click", (event) => {
  event.target.ariaExpanded = document.body.classList.toggle("settings-open");
});
document.querySelector(".segmented").addEventListener("change", (event) => ((state.mode = event.target.value), renderPage()));
addEventListener("keydown", (event) => event.key === "Escape" && (controller?.abort(), selectSpan(null)));
addEventListener("pagehide", () => controller && saveState());
connectToServer();
