// The server draws the HTML and holds all state. This script polls for it, and sends what the user does.

const POLL_MS = 400;
const PANEL_POLL_MS = 1000;
const HIDDEN_POLL_MS = 3000;
const READ_TIMEOUT_MS = 15000;
const TIME_TO_READ_MS = 700;
const TIME_TO_SAVE_MS = 60000;
const LISTED = 30;

// The server's own words, or ours. Any other error means that the connection failed.
class Refusal extends Error {}

const $ = (selector) => document.querySelector(selector);
const randomId = () => [...crypto.getRandomValues(new Uint8Array(8))].map((n) => n.toString(16).padStart(2, "0")).join("");

const addressed = location.pathname.match(/^\/c\/(\w+)/)?.[1];
// With its ids, so that a message whose answer was lost is not taken twice after a reload.
const draft = JSON.parse(sessionStorage.getItem(`draft ${addressed ?? "new"}`)) ?? {};
const id = addressed ?? draft.id ?? randomId();
let isNew = !addressed;
let boot = null;
let version = 0;
let takesText = true;
let isSending = false;
let messageKey = draft.key ?? randomId(); // The same until the text changes, so that a repeated send is taken once.
let panel = "Agents";
let openAgent = "";
let chosen = []; // The files for the next message.
let sidebarDigest = "";
// Each conversation is a page of its own, and the list must stay as it was when the user goes to another.
const list = JSON.parse(sessionStorage.getItem("list")) ?? { length: LISTED, scrollTop: 0 };

async function call(method, path, body) {
  const response = await fetch(`/api/${path}`, {
    method,
    headers: { "Content-Type": "application/json" },
    body: method === "POST" ? JSON.stringify(body ?? {}) : undefined,
    signal: method === "GET" ? AbortSignal.timeout(READ_TIMEOUT_MS) : undefined,
  });
  if (!response.ok) throw new Refusal(await response.text());
  return response;
}

// Runs what the user asked for, and shows why if it fails.
async function act(action, problem = "#problem") {
  try {
    await action();
    $(problem).hidden = true;
  } catch (error) {
    showProblem(error instanceof Refusal ? error.message : "That may not have reached the server. Try again.", problem);
  }
  refresh();
  refreshPanel();
}

function showProblem(text, problem = "#problem") {
  $(problem).textContent = text;
  $(problem).hidden = false;
}

// Only what differs is changed, so that the reader's selection, focus and place in a list all stay.
function draw(element, html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  for (const time of template.content.querySelectorAll("time")) time.textContent = when(time.dataset.seconds);
  update(element, template.content);
}

function update(parent, wanted) {
  let old = parent.firstChild;
  for (const next of [...wanted.childNodes]) {
    const match = next.id ? [...parent.children].find((child) => child.id === next.id) : old;
    const isKept = match && isSameKind(match, next);
    if (match && match === old) old = old.nextSibling;
    else if (isKept) parent.insertBefore(match, old);
    if (!isKept) {
      parent.insertBefore(next, old);
      match?.remove();
    } else if (next.nodeType === Node.TEXT_NODE) updateText(match, next.data);
    else update(match, next);
  }
  while (old) {
    const surplus = old;
    old = old.nextSibling;
    surplus.remove();
  }
}

// The reader opens a <details>, and this script disables a button, so those attributes do not count.
function isSameKind(old, next) {
  const tag = (node) => [...(node.attributes ?? [])].filter(({ name }) => name !== "open" && name !== "disabled");
  const text = (node) => JSON.stringify([node.nodeName, tag(node).map(({ name, value }) => [name, value])]);
  return text(old) === text(next);
}

function updateText(node, text) {
  const old = node.data;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  if (old !== text) node.replaceData(same, old.length - same, text.slice(same));
}

function when(seconds) {
  const [date, now] = [new Date(seconds * 1000), new Date()];
  if (date.toDateString() === now.toDateString()) return date.toLocaleTimeString([], { timeStyle: "short" });
  const year = date.getFullYear() === now.getFullYear() ? undefined : "numeric";
  return date.toLocaleDateString([], { year, month: "short", day: "numeric" });
}

function setText(selector, text) {
  if ($(selector).textContent !== text) $(selector).textContent = text;
}

// Calls `work` over and over, never twice at once. The function that it returns ends the pause early.
function poll(work, milliseconds) {
  let wake = () => {};
  let isWanted = false;
  (async () => {
    for (;;) {
      isWanted = false;
      await work();
      if (isWanted) continue;
      await new Promise((resolve) => {
        wake = resolve;
        setTimeout(resolve, document.hidden ? HIDDEN_POLL_MS : milliseconds);
      });
    }
  })();
  return () => {
    isWanted = true;
    wake();
  };
}

async function loadState() {
  const wasNew = isNew;
  let state;
  try {
    state = await (await call("GET", `state?id=${id}&since=${version}&listed=${list.length}&seen=${sidebarDigest}`)).json();
  } catch (error) {
    setText("#offline", error instanceof Refusal ? error.message : "The server cannot be reached. Trying again…");
    $("#offline").hidden = false;
    return;
  }
  $("#offline").hidden = true;
  if (state.boot !== boot && version > 0) {
    version = 0;
    return loadState();
  }
  boot = state.boot;
  if (state.sidebar !== undefined) draw($("#sidebar"), state.sidebar);
  if (!sidebarDigest) $("#sidebar").scrollTop = list.scrollTop;
  sidebarDigest = state.digest;
  setText("#running", `${state.running} running`);
  $("#running").hidden = !state.running;
  if (state.conversation) showConversation(state.conversation);
  else if (wasNew) $("#systems").hidden = !isNew;
  else showDeleted();
}

function showConversation(conversation) {
  if (isNew) becomeAddressed();
  const chat = $("#chat");
  const entries = $("#entries");
  const follows = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 60;
  if (version === 0) entries.replaceChildren();
  for (const [number, html] of conversation.entries) {
    const entry = entries.children[number] ?? entries.appendChild(document.createElement("div"));
    entry.dataset.number = number;
    draw(entry, html);
    // A second click on the last approval must not approve this one, which scrolls into its place.
    for (const button of entry.querySelectorAll("[data-approved]")) {
      button.disabled = true;
      setTimeout(() => (button.disabled = false), TIME_TO_READ_MS);
    }
  }
  if (!isSending && $(`[data-key="${messageKey}"]`)) clearDraft($("#message").value); // It did arrive.
  version = conversation.version;
  takesText = conversation.takesText;
  document.title = `${conversation.status ? "● " : ""}${conversation.title} - agency`;
  $("header").hidden = false;
  $("#systems").hidden = true;
  setText("#title", conversation.title);
  setText("#system", conversation.system);
  setText("#status", conversation.status);
  setText("#spent", conversation.spent);
  $("#cancel").disabled = !conversation.status;
  $("#send").disabled = isSending || !takesText;
  if (follows && conversation.entries.length) chat.scrollTop = chat.scrollHeight;
}

function showDeleted() {
  showProblem("There is no such conversation. It may have been deleted.");
  $("#entries").replaceChildren();
  $("header").hidden = $("#progress").hidden = true;
  $("#send").disabled = $("#cancel").disabled = true;
}

function becomeAddressed() {
  sessionStorage.removeItem(draftKey());
  isNew = false;
  history.replaceState(null, "", `/c/${id}`);
  saveDraft();
}

async function loadPanel() {
  if (!$("#panel").checkVisibility()) return;
  const path = () => `panels/${panel}?id=${id}&agent=${encodeURIComponent(openAgent)}`;
  const asked = path();
  try {
    const html = await (await call("GET", asked)).text();
    if (asked !== path()) return;
    const wasOpen = $("#details")?.dataset.of;
    draw($("#panel"), html);
    if ($("#details")?.dataset.of !== wasOpen) $("#tree [aria-pressed=true]")?.scrollIntoView({ block: "nearest" });
  } catch (error) {
    if (!(error instanceof Refusal)) return; // A lost connection is shown under the chat.
    $("#panel").textContent = error.message;
  }
}

const draftKey = () => `draft ${isNew ? "new" : id}`;

function saveDraft() {
  const [text, system] = [$("#message").value, $("[name=system]:checked").value];
  sessionStorage.setItem(draftKey(), JSON.stringify({ id, key: messageKey, text, system }));
}

function clearDraft(sent) {
  if ($("#message").value.startsWith(sent)) $("#message").value = $("#message").value.slice(sent.length);
  choose([]);
}

function choose(files) {
  chosen = files;
  for (const image of document.querySelectorAll("#chosen img")) URL.revokeObjectURL(image.src);
  $("#chosen").replaceChildren(...files.map(chip));
  $("#problem").hidden = true;
  messageKey = randomId();
  saveDraft();
}

function chip(file) {
  const make = (tag, fields) => Object.assign(document.createElement(tag), fields);
  const element = make("div");
  if (/^image\/(png|jpeg|gif|webp)$/.test(file.type)) element.append(make("img", { src: URL.createObjectURL(file), alt: "" }));
  const onclick = () => choose(chosen.filter((other) => other !== file));
  element.append(
    make("span", { className: "title", textContent: file.name }),
    make("button", { type: "button", textContent: "×", ariaLabel: `Remove ${file.name}`, onclick }),
  );
  return element;
}

function readFile(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, data: reader.result.split(",")[1] ?? "" });
    reader.onerror = () => reject(new Refusal(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

async function send() {
  const text = $("#message").value;
  if (isSending || !takesText || !(text.trim() || chosen.length)) return;
  const large = chosen.find((file) => file.size > 10 * 2 ** 20);
  if (large) throw new Refusal(`${large.name} is larger than 10 MiB.`);
  isSending = $("#send").disabled = true;
  try {
    const system = isNew ? $("[name=system]:checked").value : null;
    const files = await Promise.all(chosen.map(readFile));
    await call("POST", `conversations/${id}/messages`, { key: messageKey, text, files, system });
  } finally {
    isSending = $("#send").disabled = false;
  }
  if (isNew) becomeAddressed();
  clearDraft(text);
  $("#chat").scrollTop = $("#chat").scrollHeight;
  $("#sidebar").scrollTop = 0; // This conversation is now the first.
}

async function remove() {
  if (!confirm("Delete this conversation and its own files? Shared folders and stored objectives stay.")) return;
  await call("DELETE", `conversations/${id}`);
  location.assign("/");
}

async function removeStored({ kind, stored }) {
  const what = { objective: "objective, with its tasks and its answer", memory: "memory", action: "action" }[kind];
  if (!confirm(`Delete this ${what ?? "agent, and all that it created"}?`)) return;
  await call("DELETE", `stored/${kind}/${encodeURIComponent(stored)}?id=${id}`);
}

// A browser that followed the link itself would show a refusal only as a failed download.
async function download(link) {
  const response = await fetch(link.href);
  if (!response.ok) throw new Refusal(await response.text());
  const href = URL.createObjectURL(await response.blob());
  Object.assign(document.createElement("a"), { href, download: link.textContent.split("/").pop() }).click();
  setTimeout(() => URL.revokeObjectURL(href), TIME_TO_SAVE_MS);
}

function decide(button) {
  const entry = button.closest("[data-number]");
  const decision = { approved: button.dataset.approved === "true", reason: entry.querySelector("input").value };
  return call("POST", `conversations/${id}/approvals/${entry.dataset.number}`, decision);
}

function click(button) {
  const data = button.dataset;
  if (button.id === "cancel" || data.cancel) act(() => call("POST", `conversations/${data.cancel ?? id}/cancel`));
  else if (button.id === "delete") act(remove);
  else if (button.id === "attach") $("#files").click();
  else if (button.id === "older") act(() => (list.length += LISTED));
  else if (button.matches(".offer")) act(() => call("POST", `conversations/${id}/offers/${button.parentNode.dataset.number}`));
  else if (data.approved) act(() => decide(button));
  else if (data.stored) act(() => removeStored(data), "#panel-problem");
  else if (data.view) document.body.dataset.view = data.view;
  else if (data.agent) openAgent = openAgent === data.agent ? "" : data.agent;
  else if (data.panel) {
    panel = data.panel;
    $("#panel-problem").hidden = true;
    for (const tab of document.querySelectorAll("[role=tab]")) tab.ariaSelected = tab === button;
  }
  refreshPanel();
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (button) click(button);
  else if (event.target.matches("a.file")) {
    event.preventDefault();
    act(() => download(event.target), "#panel-problem");
  }
});
$("#composer").addEventListener("submit", (event) => {
  event.preventDefault();
  act(send);
});
$("#composer").addEventListener("input", () => {
  messageKey = randomId();
  saveDraft();
});
$("#message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#composer").requestSubmit();
});
$("#files").addEventListener("change", () => {
  choose([...chosen, ...$("#files").files]);
  $("#files").value = "";
});
addEventListener("pagehide", () => {
  sessionStorage.setItem("list", JSON.stringify({ ...list, scrollTop: $("#sidebar").scrollTop }));
});
$("#systems").addEventListener("change", saveDraft);
$("#message").value = draft.text ?? "";
for (const choice of document.querySelectorAll("[name=system]")) choice.checked ||= choice.value === draft.system;

const refresh = poll(loadState, POLL_MS);
const refreshPanel = poll(loadPanel, PANEL_POLL_MS);
document.addEventListener("visibilitychange", refresh);
