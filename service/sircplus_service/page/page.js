// Gets images from the user, and answers from the service.

import { element, newCard, percent, showAnswer, showCommand, showError, showPicture } from "./answer.js";
import { byId, call, session } from "./calls.js";

const AT_ONCE = 4;
const GROUP_TITLES = new Map([
  ["clean", "Clean"],
  ["hard", "Hard"],
  ["other", "Something else"],
]);
const TALLIED = { accept: "accepted", reject: "rejected", error: "failed", waiting: "waiting" };

const waiting = [];
let running = 0;
let model = null;

function describeTarget({ kind, value, prices }) {
  if (prices) return `Least cost: ${prices.wrong} for a wrong answer, ${prices.review} for a review`;
  return {
    recall: `Accept ${percent(value)} of correctly classified images`,
    coverage: `Accept ${percent(value)} of all images`,
    max_error: `At most ${percent(value)} of accepted images wrong`,
  }[kind];
}

async function loadModel() {
  model = await call("v1/model");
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
}

async function loadSamples() {
  const groups = Map.groupBy(await call("samples"), ({ group }) => group);
  const parts = [...groups].flatMap(([group, samples]) => {
    const buttons = element("div", { className: "group" });
    for (const { name, url } of samples) {
      const button = element("button", { type: "button", title: name });
      button.append(element("img", { src: url, alt: name }));
      button.onclick = () => add([{ name, url }]);
      buttons.append(button);
    }
    return [element("h3", { textContent: GROUP_TITLES.get(group) ?? group }), buttons];
  });
  byId("groups").replaceChildren(...parts);
  byId("samples").hidden = groups.size === 0;
}

function addFiles(files) {
  add([...files].map((file) => ({ name: file.name, file })));
}

// Each has a `name`, and a `file` or the `url` of one.
function add(images) {
  const jobs = images.map((image) => ({ ...image, card: newCard(image.name) }));
  if (!jobs.length) return;
  byId("results").prepend(...jobs.map(({ card }) => card));
  waiting.push(...jobs);
  showTally();
  if (session.needsKey) byId("key").focus();
  else jobs[0].card.scrollIntoView({ block: "nearest" });
  sendWaiting();
}

function showTally() {
  const cards = [...byId("results").children];
  const counts = Object.entries(TALLIED).flatMap(([outcome, word]) => {
    const count = cards.filter((card) => card.dataset.outcome === outcome).length;
    return count ? [`${count} ${word}`] : [];
  });
  byId("tally").textContent = counts.join(", ");
  byId("empty").hidden = cards.length > 0;
  byId("summary").hidden = !cards.length;
}

function sendWaiting() {
  while (waiting.length && running < AT_ONCE && !session.needsKey) {
    running += 1;
    classify(waiting.shift()).finally(() => {
      running -= 1;
      showTally();
      sendWaiting();
    });
  }
}

async function fetchSample(url) {
  try {
    return await call(url, { as: "blob" });
  } catch (failure) {
    if (failure.status === 404) failure.message = "The service no longer has this sample.";
    throw failure;
  }
}

async function classify(job) {
  const { card } = job;
  showCommand(card, job, Boolean(session.key));
  try {
    const file = job.file ?? (await fetchSample(job.url));
    const shown = showPicture(card, file);
    const answer = await call("v1/predict", { method: "POST", body: file });
    // After a reload, the threshold's place is the new bundle's.
    if (answer.bundle_id !== model?.bundle_id) await loadModel().catch(() => {});
    showAnswer(card, answer, answer.bundle_id === model?.bundle_id ? model : null);
    if (!(await shown)) await askForPreview(card, file);
  } catch (failure) {
    if (failure.status === 401) return waiting.unshift(job); // sent again once there is a key
    showError(card, failure.message, failure.body);
  }
  if (card === byId("results").firstElementChild) card.scrollIntoView({ block: "nearest" });
}

// Few browsers show HEIC or TIFF.
async function askForPreview(card, file) {
  const small = await call("preview", { method: "POST", body: file, as: "blob" }).catch(() => null);
  if (small) await showPicture(card, small);
}

byId("choose").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  addFiles(target.files);
  target.value = ""; // so that the same file can be picked again
};
byId("clear").onclick = () => {
  waiting.length = 0;
  byId("results").replaceChildren();
  showTally();
  byId("choose").focus();
};
byId("key-form").addEventListener("submit", () => byId("choose").focus());

document.addEventListener("paste", (event) => addFiles(event.clipboardData.files));
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    event.preventDefault();
    byId("drop").classList.toggle("over", type === "dragover");
    if (type === "drop") addFiles(event.dataTransfer.files);
  });
}

// A failure shows as the notice, or as the form for the key.
session.ready = () => Promise.allSettled([loadModel(), loadSamples()]).then(sendWaiting);
session.ready();
