// Gets images from the user, and answers from the service. URLs are relative, for proxies.

import { element, newCard, percent, showAnswer, showCommand, showError } from "./answer.js";

const AT_ONCE = 4;
const GROUP_TITLES = new Map([
  ["clean", "Clean"],
  ["hard", "Hard"],
  ["other", "Something else"],
]);

const byId = (id) => document.getElementById(id);
const waiting = [];
let running = 0;
let model = null;
let key = ""; // kept in memory only
let needsKey = false;

async function call(path, options = {}) {
  const sent = key;
  const headers = sent ? { Authorization: `Bearer ${sent}` } : {};
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401 && sent === key) askForKey();
  const body = await response.json().catch(() => null); // a proxy's error may be HTML
  return { status: response.status, ok: response.ok && body !== null, body };
}

function askForKey() {
  needsKey = true;
  byId("notice").textContent = key ? "That key was refused." : "";
  byId("key-form").hidden = false;
  byId("key").select();
}

function describeTarget({ kind, value, prices }) {
  if (prices) return `Least cost: ${prices.wrong} for a wrong answer, ${prices.review} for a review`;
  return {
    recall: `Accept ${percent(value)} of correctly classified images`,
    coverage: `Accept ${percent(value)} of all images`,
    max_error: `At most ${percent(value)} of accepted images wrong`,
  }[kind];
}

async function loadModel() {
  const { ok, body } = await call("v1/model");
  if (!ok) return false;
  model = body;
  const withheld = model.target.always_review.map((index) => model.classes[index]);
  const facts = {
    Model: `${model.stages.map((stage) => stage.model).join(" → ")}, ${model.classes.length} classes`,
    Target: describeTarget(model.target),
    Rejects: `About ${percent(model.expected_rejection_rate)} of usual traffic`,
    ...(withheld.length && { "Always reviews": withheld.join(", ") }),
    Bundle: `${model.bundle_id}, ${model.precision} on ${model.device}`,
  };
  const lines = Object.entries(facts).flatMap(([name, fact]) => [
    element("dt", { textContent: name }),
    element("dd", { textContent: fact }),
  ]);
  byId("model").querySelector("dl").replaceChildren(...lines);
  byId("model").hidden = false;
  return true;
}

async function loadSamples() {
  const groups = new Map();
  for (const { name, group, url } of (await call("samples")).body ?? []) {
    if (!groups.has(group)) {
      groups.set(group, element("div", { className: "group" }));
      const title = element("h3", { textContent: GROUP_TITLES.get(group) ?? group });
      byId("samples").append(title, groups.get(group));
    }
    const button = element("button", { type: "button", title: name });
    button.append(element("img", { src: url, alt: name }));
    button.onclick = () =>
      fetch(url)
        .then(async (response) => add([new File([await response.blob()], name)]))
        .catch(showUnreachable);
    groups.get(group).append(button);
  }
  byId("samples").hidden = groups.size === 0;
}

function showUnreachable() {
  byId("notice").textContent = "The service cannot be reached.";
}

function add(files) {
  const jobs = [...files].map((file) => ({ file, card: newCard(file) }));
  if (!jobs.length) return;
  byId("results").prepend(...jobs.map(({ card }) => card));
  showResults(true);
  waiting.push(...jobs);
  if (needsKey) byId("key").focus();
  sendWaiting();
}

function showResults(any) {
  byId("empty").hidden = any;
  byId("clear").hidden = !any;
}

function sendWaiting() {
  while (waiting.length && running < AT_ONCE && !needsKey) {
    running += 1;
    classify(waiting.shift()).finally(() => {
      running -= 1;
      sendWaiting();
    });
  }
}

async function classify(job) {
  const { file, card } = job;
  showCommand(card, file.name, new URL("v1/predict", document.baseURI).href, Boolean(key));
  try {
    const { status, ok, body } = await call("v1/predict", { method: "POST", body: file });
    if (status === 401) return waiting.unshift(job); // sent again once there is a key
    if (ok) {
      // After a reload, the threshold's place is the new bundle's.
      if (body.bundle_id !== model?.bundle_id) await loadModel();
      showAnswer(card, body, body.bundle_id === model?.bundle_id ? model : null);
    } else {
      showError(card, body?.error ?? `The answer had status ${status}.`, body);
    }
  } catch {
    showError(card, "The file cannot be read, or the service cannot be reached.");
  }
  if (card === byId("results").firstElementChild) card.scrollIntoView({ block: "nearest" });
}

byId("choose").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  add(target.files);
  target.value = ""; // so that the same file can be picked again
};
byId("clear").onclick = () => {
  waiting.length = 0;
  byId("results").replaceChildren();
  showResults(false);
  byId("choose").focus();
};
byId("key-form").onsubmit = async (event) => {
  event.preventDefault();
  // A header carries bytes: one character for each byte of the key's UTF-8.
  key = String.fromCharCode(...new TextEncoder().encode(byId("key").value.trim()));
  if (!(await loadModel().catch(showUnreachable))) return;
  needsKey = false;
  byId("notice").textContent = "";
  byId("key-form").hidden = true;
  byId("choose").focus();
  sendWaiting();
};

document.addEventListener("paste", (event) => add(event.clipboardData.files));
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    byId("drop").classList.toggle("over", type === "dragover");
    if (type === "drop") add(event.dataTransfer.files);
  });
}

Promise.all([loadModel(), loadSamples()]).catch(showUnreachable);
