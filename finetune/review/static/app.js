// The review page. Names from the data reach the document only as text nodes and attribute values, never as markup.
"use strict";

const TOKEN = new URLSearchParams(location.search).get("token");
const PAGE_SIZE = 48;
const LARGEST_MATRIX = 12;
const MOST_MATCHES = 50;
const MOST_UNDOS = 200;
const NO_CLASS = -1;
const QUEUES = {
  issues: ["Label errors", "The most doubtful labels come first. Accept takes the prediction, and Keep confirms the label."],
  duplicates: ["Conflicting copies", "These are copies of one picture with different labels."],
  confusion: ["Confusions", "Choose a cell. Its predictions are from probes that were not fitted on those images."],
  unlabelled: ["To label", "These unlabelled images are uncertain and varied. Refit chooses the next ones."],
  decided: ["Decided", "The latest decisions come first. Undo takes back the one that you have chosen here."],
};

// What this tab shows. It is kept over a reload. The decisions themselves are on the server's disk.
const view = { queue: "issues", cell: null, isGrid: false, position: 0, undos: [] };
Object.assign(view, JSON.parse(sessionStorage.getItem(TOKEN)));
let state; // the server's description of the review
let page = { total: 0, offset: 0, images: [] };
let selected = new Set(); // ids, in the grid
let lastClicked = 0;
let isBusy = false;

const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en");
const fileName = (path) => path.split(/[\\/]/).pop();
const nameLabels = (labels) => (labels === null ? "unlabelled" : labels.join(", ") || "no labels");
const nameDecision = (decision) => (decision.labels === null ? "dropped" : nameLabels(decision.labels));
const areSame = (labels, others) => JSON.stringify(labels?.toSorted()) === JSON.stringify(others?.toSorted());
const currentImage = () => page.images[view.position - page.offset];
const currentLabels = (image) => image.decision?.labels ?? image.label;

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// ---- The server

function address(path, query = {}) {
  return `${path}?${new URLSearchParams({ ...query, token: TOKEN })}`;
}

async function request(path, query, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(address(`api/${path}`, query), body ? post : {}).catch(() => {
    throw new Error("The server does not answer. Is `finetune review` still running?");
  });
  if (response.ok) return response.json();
  const isJson = response.headers.get("Content-Type") === "application/json";
  const error = new Error(isJson ? (await response.json()).detail : await response.text());
  throw Object.assign(error, { status: response.status });
}

async function loadPage() {
  const [given, predicted] = view.cell ?? [NO_CLASS, NO_CLASS];
  const offset = view.position - (view.position % PAGE_SIZE);
  page = { offset, ...(await request(`queues/${view.queue}`, { given, predicted, offset, limit: PAGE_SIZE })) };
  selected = new Set();
  if (view.position && view.position >= page.total) {
    view.position = Math.max(0, page.total - 1);
    await loadPage();
  }
}

// Runs one thing at a time. A key that comes meanwhile is ignored, as it would decide an image that nobody has seen.
async function perform(action, failure = "") {
  if (isBusy) return;
  isBusy = true;
  document.body.ariaBusy = "true";
  try {
    byId("error").hidden = true;
    await action();
  } catch (error) {
    showError(`${failure} ${error.message}`);
    if (error.status === 409) await reload().catch(() => {});
  }
  isBusy = false;
  document.body.ariaBusy = "false";
  sessionStorage.setItem(TOKEN, JSON.stringify(view));
  if (state) draw();
}

async function reload() {
  state = await request("state");
  await loadPage();
}

function showError(text) {
  byId("status").textContent = "";
  Object.assign(byId("error"), { textContent: text.trim(), hidden: false });
}

// ---- Decisions

function listTargets() {
  return view.isGrid ? page.images.filter((image) => selected.has(image.id)) : [currentImage()].filter(Boolean);
}

// `choose` returns the decision for an image: {labels: [...]}, {labels: null} to drop it, or null for none.
function decide(choose, images = listTargets()) {
  if (!images.length) return;
  const changes = images.map((image) => ({ id: image.id, decision: choose(image), expected: image.decision }));
  const subject = images.length > 1 ? `${images.length} images` : fileName(images[0].path);
  const [{ decision }] = changes;
  const outcome = images.length > 1 ? "" : `: ${decision ? nameDecision(decision) : "undecided"}`;
  return perform(async () => {
    state = await request("decisions", {}, changes);
    view.undos = [...view.undos, { changes, subject, position: view.position, queue: view.queue }].slice(-MOST_UNDOS);
    await showSaved(`Saved ${subject}${outcome}`);
  }, "Not saved.");
}

async function showSaved(text) {
  byId("status").textContent = text;
  // The decision is on the disk even if the next images cannot be loaded, so that is not shown as a failed save.
  await loadPage().catch((error) => {
    page = { total: 0, offset: 0, images: [] };
    showError(`${text}, but the next images could not be loaded. ${error.message}`);
  });
}

function undo() {
  if (view.queue === "decided") return decide(() => null);
  const last = view.undos.at(-1);
  if (!last) return;
  const changes = last.changes.map(({ id, decision, expected }) => ({ id, decision: expected, expected: decision }));
  return perform(async () => {
    state = await request("decisions", {}, changes).catch((error) => {
      if (error.status === 409) view.undos.pop();
      throw error;
    });
    view.undos.pop();
    if (last.queue === view.queue) view.position = last.position;
    await showSaved(`Undid ${last.subject}`);
  }, "Not undone.");
}

// A single class replaces the label. For multi-label, it is added or removed.
function chooseClass(name) {
  if (!state.multilabel) return decide(() => ({ labels: [name] }));
  openPicker();
  if (byId("picker").open) pick(name);
}

// ---- Choosing classes

const picker = { matches: [], active: 0, added: new Set(), removed: new Set(), shared: [] };
const isPicked = (name) => picker.added.has(name) || (picker.shared.includes(name) && !picker.removed.has(name));

function openPicker() {
  const images = listTargets();
  if (!images.length || isBusy) return;
  const labels = images.map((image) => currentLabels(image) ?? []);
  picker.shared = labels[0].filter((name) => labels.every((others) => others.includes(name)));
  picker.added = new Set();
  picker.removed = new Set();
  byId("search").value = "";
  byId("picker").showModal();
  drawPicker(0);
}

function drawPicker(active) {
  const text = byId("search").value.trim();
  const wanted = text.toLowerCase();
  const known = [...new Set([...state.classes, ...picker.added])];
  const rank = (name) => (name.toLowerCase() === wanted ? -1 : name.toLowerCase().indexOf(wanted));
  const matches = known.filter((name) => name.toLowerCase().includes(wanted)).sort((a, b) => rank(a) - rank(b));
  picker.matches = matches.slice(0, MOST_MATCHES);
  const isNew = text && !known.some((name) => name.toLowerCase() === wanted);
  if (isNew) picker.matches.push(text);
  // Enter alone never makes a class of a typing error. That takes an arrow key or a click.
  picker.active = active ?? (matches.length ? 0 : -1);

  const buttons = picker.matches.map((name, index) => {
    const title = isNew && index === picker.matches.length - 1 ? `Add the new class “${name}”` : name;
    const className = index === picker.active ? "active" : "";
    const ariaPressed = String(state.multilabel && isPicked(name));
    return make("button", { className, ariaPressed, tabIndex: -1, onclick: () => pick(name) }, title);
  });
  byId("matches").replaceChildren(...buttons);
  buttons[picker.active]?.scrollIntoView({ block: "nearest" });
  byId("apply").hidden = byId("picked").hidden = !state.multilabel;
  byId("picked").textContent = `Labels: ${nameLabels(known.filter(isPicked))}. Enter in the empty box applies them.`;
  byId("search").focus();
}

function pick(name) {
  if (!state.multilabel) {
    byId("picker").close();
    return chooseClass(name);
  }
  const [gains, loses] = isPicked(name) ? [picker.removed, picker.added] : [picker.added, picker.removed];
  gains.add(name);
  loses.delete(name);
  byId("search").value = "";
  drawPicker(-1);
}

function applyPicked() {
  byId("picker").close();
  decide((image) => {
    const labels = new Set([...(currentLabels(image) ?? []), ...picker.added]);
    return { labels: [...labels].filter((name) => !picker.removed.has(name)) };
  });
}

function onSearchKey(event) {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if ((!step && event.key !== "Enter") || event.isComposing) return;
  event.preventDefault();
  if (step) drawPicker(Math.max(0, Math.min(picker.matches.length - 1, picker.active + step)));
  else if (picker.active >= 0) pick(picker.matches[picker.active]);
  else if (state.multilabel && !byId("search").value) applyPicked();
}

// ---- Moving about

function show(changes) {
  return perform(async () => {
    Object.assign(view, { position: 0 }, changes);
    await reload();
  });
}

function move(step) {
  const position = view.isGrid ? page.offset + step * PAGE_SIZE : view.position + step;
  if (position >= 0 && position < page.total) show({ position });
}

function select(index, event) {
  const isOn = !selected.has(page.images[index].id);
  const start = event.shiftKey ? lastClicked : index;
  for (const image of page.images.slice(Math.min(start, index), Math.max(start, index) + 1)) {
    selected[isOn ? "add" : "delete"](image.id);
  }
  lastClicked = index;
  drawSelection();
}

function selectAll() {
  selected = new Set(selected.size === page.images.length ? [] : page.images.map((image) => image.id));
  drawSelection();
}

function refit() {
  return perform(async () => {
    byId("status").textContent = "Refitting…";
    state = await request("refit", {}, {});
    view.position = 0;
    await loadPage();
    byId("status").textContent = `Refitted in ${state.refit.seconds.toFixed(1)} s`;
  }, "Not refitted.");
}

async function watchSaving(start) {
  try {
    state.save = (await (start ? request("save", {}, {}) : request("state"))).save;
  } catch (error) {
    state.save = { ...state.save, status: "failed", message: error.message };
  }
  const { status, message, command } = state.save;
  const heading = { running: "Fitting…\n", failed: "Not saved.\n" }[status] ?? "";
  byId("command").textContent = command;
  const className = status === "failed" ? "differs" : "";
  Object.assign(byId("save-message"), { textContent: heading + message, hidden: status === "none", className });
  byId("save").disabled = status === "running";
  if (status === "running" && byId("saving").open) setTimeout(watchSaving, 1000, false);
}

// ---- Drawing

function draw() {
  drawHeader();
  byId("hint").textContent = QUEUES[view.queue][1];
  byId("view-name").textContent = view.isGrid ? "One" : "Grid";
  byId("confusion").hidden = view.queue !== "confusion";
  if (view.queue === "confusion") drawConfusion();
  const isEmpty = !page.images.length;
  byId("empty").hidden = !isEmpty || (view.queue === "confusion" && !view.cell);
  const hint = view.queue === "unlabelled" ? " Refit for more, or start the review with --unlabelled PATH." : "";
  byId("empty").textContent = `There is nothing here.${hint}`;
  byId("single").hidden = isEmpty || view.isGrid;
  byId("grid").hidden = isEmpty || !view.isGrid;
  if (view.isGrid) drawGrid();
  else if (!isEmpty) drawImage(currentImage());
  drawSelection();
}

function drawHeader() {
  document.title = `${state.run} · finetune review`;
  byId("run").textContent = state.run;
  const { relabel, keep, add, drop } = state.actions;
  byId("tally").textContent = `${count(relabel)} relabelled · ${count(keep)} kept · ${count(add)} added · ${count(drop)} dropped`;
  const tabs = Object.entries(QUEUES).map(([queue, [title]]) => {
    const text = queue in state.counts ? `${title} ${count(state.counts[queue])}` : title;
    return make("button", { id: `queue-${queue}`, ariaPressed: String(queue === view.queue), onclick: () => show({ queue }) }, text);
  });
  byId("queues").replaceChildren(...tabs);

  byId("metric").hidden = !state.refit;
  if (!state.refit) return;
  const { metric, shown, images, split, relabelled } = state.refit;
  const method = split === "cv" ? "Cross-validated" : "Validation";
  const caution = relabelled ? ` You relabelled ${count(relabelled)} of them, and accepting a prediction raises both figures.` : "";
  byId("metric").replaceChildren(
    make("b", {}, `${method} ${metric}: ${shown[0]} before, ${shown[1]} after.`),
    ` Both are on the same ${count(images)} images, with their labels at the last refit.${caution}`,
  );
}

function makePicture(image, side) {
  return make("img", { src: address(`images/${image.id}`, { side }), alt: fileName(image.path), title: image.path });
}

function drawImage(image) {
  Object.assign(byId("picture"), { src: address(`images/${image.id}`), alt: fileName(image.path) });
  const origin = image.held_out ? " · a validation image" : "";
  byId("position").textContent = `${count(view.position + 1)} of ${count(page.total)}${origin}`;
  Object.assign(byId("path"), { textContent: fileName(image.path), title: image.path });
  byId("label").textContent = nameLabels(image.label);
  const className = image.label && !areSame(image.label, image.predicted) ? "differs" : "";
  Object.assign(byId("prediction"), { textContent: nameLabels(image.predicted), className });
  byId("decision").hidden = byId("decision-title").hidden = !image.decision;
  byId("decision").textContent = image.decision ? nameDecision(image.decision) : "";
  const choices = image.probable.map(([name, probability], index) => {
    const parts = [make("kbd", {}, index + 1), make("span", {}, name), `${Math.round(100 * probability)}%`];
    return make("button", { onclick: () => chooseClass(name) }, ...parts);
  });
  byId("probable").replaceChildren(...choices);
  drawNeighbours(image);
  const next = page.images[view.position - page.offset + 1];
  if (next) new Image().src = address(`images/${next.id}`);
}

async function drawNeighbours(image) {
  byId("neighbours").replaceChildren();
  const neighbours = await request(`neighbours/${image.id}`).catch(() => []);
  if (image !== currentImage()) return;
  const figures = neighbours.map((other) => {
    const caption = `${other.is_copy ? "Copy: " : ""}${nameDecision({ labels: other.label })}`;
    return make("figure", {}, makePicture(other, 256), make("figcaption", {}, caption));
  });
  byId("neighbours").replaceChildren(...figures);
}

function drawGrid() {
  const cards = page.images.map((image, index) => {
    const lines = [make("b", {}, nameLabels(image.label))];
    if (image.decision) lines.push(make("span", {}, `Decided: ${nameDecision(image.decision)}`));
    else if (!areSame(image.label, image.predicted)) {
      lines.push(make("span", { className: "differs" }, `Predicted: ${nameLabels(image.predicted)}`));
    }
    const ondblclick = () => show({ isGrid: false, position: page.offset + index });
    return make("button", { onclick: (event) => select(index, event), ondblclick }, makePicture(image, 256), ...lines);
  });
  byId("grid").replaceChildren(...cards);
}

function drawSelection() {
  for (const [index, card] of [...byId("grid").children].entries()) {
    card.ariaPressed = String(selected.has(page.images[index]?.id));
  }
  const images = listTargets();
  for (const id of ["accept", "relabel", "drop"]) byId(id).disabled = !images.length;
  byId("keep").disabled = !images.length || images.some((image) => image.label === null);
  byId("undo").disabled = view.queue === "decided" ? !images.length : !view.undos.length;
  byId("select-all").hidden = !view.isGrid;
  byId("previous").disabled = (view.isGrid ? page.offset : view.position) === 0;
  byId("next").disabled = (view.isGrid ? page.offset + PAGE_SIZE : view.position + 1) >= page.total;
}

function drawConfusion() {
  const { classes, cells } = state.confusion;
  const makeCell = (given, predicted, text) => {
    const ariaPressed = String(String(view.cell) === String([given, predicted]));
    const className = given === predicted ? "" : "differs";
    return make("button", { ariaPressed, className, onclick: () => show({ cell: [given, predicted] }) }, text);
  };
  if (state.multilabel || classes.length > LARGEST_MATRIX) {
    const mistakes = cells.filter(([given, predicted]) => given !== predicted);
    const buttons = mistakes.map(([given, predicted, images]) => {
      let text = `${classes[given]} → ${classes[predicted]}`;
      if (given === NO_CLASS) text = `${classes[predicted]}: predicted, not labelled`;
      if (predicted === NO_CLASS) text = `${classes[given]}: labelled, not predicted`;
      return makeCell(given, predicted, `${text} (${count(images)})`);
    });
    return byId("cells").replaceChildren(...buttons);
  }
  const sizes = new Map(cells.map(([given, predicted, images]) => [String([given, predicted]), images]));
  const rows = classes.map((name, given) => {
    const columns = classes.map((_, predicted) => {
      const images = sizes.get(String([given, predicted]));
      return make("td", {}, images ? makeCell(given, predicted, count(images)) : "");
    });
    return make("tr", {}, make("th", {}, name), ...columns);
  });
  const header = make("tr", {}, make("th", {}, "label ↓ prediction →"), ...classes.map((name) => make("th", {}, name)));
  byId("cells").replaceChildren(make("table", {}, header, ...rows));
}

// ---- Buttons and keys

const CLICKS = {
  accept: () => decide((image) => ({ labels: image.predicted })),
  keep: () => decide((image) => ({ labels: image.label })),
  relabel: openPicker,
  drop: () => decide(() => ({ labels: null })),
  undo,
  refit,
  "select-all": selectAll,
  "toggle-view": () => show({ isGrid: !view.isGrid, position: view.position }),
  previous: () => move(-1),
  next: () => move(1),
  apply: applyPicked,
  "close-picker": () => byId("picker").close(),
  "open-save": () => {
    byId("saving").showModal();
    watchSaving(false);
  },
  save: () => watchSaving(true),
  "close-save": () => byId("saving").close(),
};
const KEYS = {
  a: "accept", k: "keep", l: "relabel", d: "drop", u: "undo", r: "refit", s: "select-all", g: "toggle-view",
  arrowleft: "previous", arrowright: "next",
};

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || isBusy || document.querySelector("dialog[open]")) return;
  if (event.repeat && !event.key.startsWith("Arrow")) return; // a key that is held down must not decide image after image
  let button = byId(KEYS[event.key.toLowerCase()]);
  if (/^[1-9]$/.test(event.key) && !byId("single").hidden) button = byId("probable").children[event.key - 1];
  if (!button || button.hidden) return;
  event.preventDefault();
  button.click();
}

for (const [id, action] of Object.entries(CLICKS)) byId(id).onclick = () => action();
byId("search").oninput = () => drawPicker();
byId("search").onkeydown = onSearchKey;
document.addEventListener("keydown", onKey);
perform(reload);
