// The page on which to drop photos. Names of classes and files are only ever set as textContent.
"use strict";

const TOP_CLASSES = 5;
const SHOWN_LABELS = 12;
const LEADING_COLUMNS = 4; // path, label, confidence and status
const STATUS_TITLES = { unsure: "Unsure", unknown: "Unlike the training images" };

const byId = (id) => document.getElementById(id);
let metadata = null;
let uploads = Promise.resolve(); // photos are sent one after another, so that a large drop cannot fill the queue

// Returns the answer's status and JSON. The paths are relative, so the page also works under a proxy's prefix.
async function ask(path, options = {}) {
  const token = byId("token").value.trim();
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  try {
    const response = await fetch(path, { ...options, headers });
    const body = await response.json().catch(() => ({ error: `The server answered with status ${response.status}.` }));
    return { status: response.status, body };
  } catch {
    return { status: 0, body: { error: "The request could not be sent. Is the server still running?" } };
  }
}

async function loadMetadata() {
  const { status, body } = await ask("metadata");
  const needsToken = status === 401;
  byId("login").hidden = !needsToken;
  byId("drop").hidden = status !== 200;
  byId("error").hidden = status === 200 || (needsToken && !byId("token").value);
  if (status !== 200) {
    byId("error").textContent = needsToken ? "That is not the server's token." : body.error;
    return;
  }
  metadata = body;
  const noun = body.task === "regression" ? "Targets" : "Classes";
  byId("name").textContent = body.name;
  byId("about").textContent = `Task: ${body.task}. ${noun}: ${body.classes.length.toLocaleString("en")}.`;
}

function addPhotos(files) {
  if (!metadata) return;
  const cards = [...files].map((file) => {
    const card = byId("card").content.firstElementChild.cloneNode(true);
    card.querySelector("h2").textContent = "Predicting…";
    card.querySelector(".file").textContent = file.name;
    uploads = uploads.then(() => Promise.all([drawPreview(card, file), predict(card, file)]));
    return card;
  });
  byId("results").prepend(...cards);
}

async function drawPreview(card, file) {
  const picture = await createImageBitmap(file).catch(() => null);
  if (!picture) return; // the server reads formats that a browser does not, such as TIFF
  const canvas = card.querySelector("canvas");
  const scale = canvas.width / Math.max(picture.width, picture.height);
  const width = picture.width * scale;
  const height = picture.height * scale;
  canvas.getContext("2d").drawImage(picture, (canvas.width - width) / 2, (canvas.height - height) / 2, width, height);
  picture.close();
}

async function predict(card, file) {
  const query = metadata.task === "multiclass" ? `?top_k=${TOP_CLASSES}` : "";
  const { status, body } = await ask(`predict${query}`, { method: "POST", body: file });
  const title = card.querySelector("h2");
  if (status !== 200) {
    card.classList.add("failed");
    title.textContent = body.status === "unreadable" ? `Unreadable: ${body.error}` : body.error;
    return;
  }
  const isRegression = metadata.task === "regression";
  title.textContent = STATUS_TITLES[body.status] ?? (isRegression ? "Predicted values" : body.label || "No labels");
  for (const [name, value] of listOutputs(body)) {
    if (value === null || value === undefined) continue;
    const row = card.querySelector("table").insertRow();
    row.insertCell().textContent = name;
    if (!isRegression) row.insertCell().append(Object.assign(document.createElement("progress"), { value }));
    row.insertCell().textContent = isRegression ? String(value) : `${(100 * value).toFixed(1)}%`;
  }
}

// Returns pairs of a class and its probability, or of a target and its value.
function listOutputs(prediction) {
  if (metadata.task === "multiclass") {
    const ranks = Array.from({ length: TOP_CLASSES }, (_, index) => index + 1);
    return ranks.map((rank) => [prediction[`label_${rank}`], prediction[`confidence_${rank}`]]);
  }
  // A class's column has another name if the class is called "label", for example.
  const outputs = metadata.classes.map((name, index) => [name, prediction[metadata.columns[LEADING_COLUMNS + index]]]);
  if (metadata.task === "regression") return outputs;
  return outputs.sort((first, second) => second[1] - first[1]).slice(0, SHOWN_LABELS);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  loadMetadata();
});
byId("files").addEventListener("change", (event) => {
  addPhotos(event.target.files);
  event.target.value = ""; // so that the same photo can be chosen again
});
document.addEventListener("paste", (event) => addPhotos(event.clipboardData.files));
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
document.addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  addPhotos(event.dataTransfer.files);
});
loadMetadata();
