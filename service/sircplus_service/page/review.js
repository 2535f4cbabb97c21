// One stored image at a time. The next is shown only once the service has saved the label.

import { element } from "./answer.js";
import { askForKey, byId, call, notify, session } from "./calls.js";

const AHEAD = 3;
const MOST_MATCHES = 7;
const ATTEMPTS = 5;

let line = []; // its first image is the one shown
const passed = new Map(); // by id, in order: what was labelled or skipped, and how
let waiting = 0;
let labelled = 0;
let choices = [];
let marked = 0;
let isBusy = false;

const plain = (text) => text.normalize("NFD").replace(/\p{M}/gu, "").replace(/[_-]/g, " ").toLowerCase();
const query = () => plain(byId("search").value).trim();
const isShown = () => line.length > 0 && !byId("picture").hidden;
// Where the classes are digits, the key 3 had better mean 3.
const hasOwnKeys = (task) => task.classes.every((name) => /^\d$/.test(name));

// One step at a time, so that a quick second key cannot label an image that was never seen.
async function step(action) {
  if (isBusy) return;
  isBusy = true;
  document.body.setAttribute("aria-busy", "true");
  try {
    await action();
    await show();
  } catch (failure) {
    if (failure.status && failure.status !== 401) notify(failure.message);
  } finally {
    isBusy = false;
    document.body.removeAttribute("aria-busy");
  }
}

// A batch may hold nothing but images that were skipped.
async function refill() {
  const which = byId("which").value;
  for (let attempt = 0; attempt < ATTEMPTS && !line.length; attempt += 1) {
    const found = await call(`review/images${which && `?decision=${which}`}`);
    waiting = found.waiting;
    line = found.images
      .filter((task) => !passed.has(task.prediction_id))
      .map((task) => ({ ...task, classes: [...new Set(found.classes[task.bundle_id])] }));
    if (found.images.length >= waiting) break;
  }
}

function pictureOf(task) {
  task.picture ??= call(`review/images/${task.prediction_id}`, { as: "blob" }).catch((failure) => {
    task.picture = null;
    return failure;
  });
  return task.picture;
}

async function show() {
  const picture = byId("picture");
  picture.hidden = true;
  byId("message").textContent = "";
  byId("search").value = "";
  byId("search").blur();
  await refill();
  line.slice(0, AHEAD).forEach(pictureOf);
  const found = line.length ? await pictureOf(line[0]) : null;
  if (found instanceof Blob) {
    URL.revokeObjectURL(picture.src);
    picture.src = URL.createObjectURL(found);
    await picture.decode();
    picture.classList.toggle("tiny", picture.naturalWidth < 100);
    picture.hidden = false;
  } else {
    const done = waiting ? "Only skipped images are left. Reload to see them." : "No image is waiting.";
    byId("message").textContent = found?.message ?? done;
  }
  document.querySelector("main").hidden = false;
  byId("progress").textContent = `${labelled} labelled, ${waiting.toLocaleString("en")} waiting`;
  byId("search").placeholder = line.length ? `Search ${line[0].classes.length} classes ( / )` : "";
  byId("search").disabled = byId("none").disabled = !isShown();
  byId("skip").disabled = !line.length;
  byId("undo").disabled = !passed.size;
  offer();
}

// The name itself first, then names that begin with the text, then any that hold its words.
function matches(classes, text) {
  const rank = (name) => (name === text ? 0 : name.startsWith(text) ? 1 : 2);
  return classes
    .filter((name) => text.split(/\s+/).every((word) => plain(name).includes(word)))
    .sort((a, b) => rank(plain(a)) - rank(plain(b)) || a.length - b.length);
}

function offer(mark = 0) {
  const [task] = line;
  const text = query();
  const all = !isShown() ? [] : text ? matches(task.classes, text) : task.likeliest;
  choices = all.slice(0, MOST_MATCHES);
  marked = Math.max(0, Math.min(mark, choices.length - 1));
  const buttons = choices.map((name, place) => {
    const button = element("button", { type: "button", onclick: () => label(name) });
    button.classList.toggle("marked", Boolean(text) && place === marked);
    const key = text ? "" : hasOwnKeys(task) ? name : place + 1;
    button.append(element("kbd", { textContent: key }), element("span", { textContent: name }));
    return button;
  });
  byId("choices").replaceChildren(...buttons);
  let hint = all.length > MOST_MATCHES ? `${all.length - MOST_MATCHES} more. Keep typing.` : "";
  if (text && !all.length) hint = "No class has that name.";
  byId("found").textContent = hint;
}

function pass(wasLabelled, remark) {
  const task = line.shift();
  passed.set(task.prediction_id, { task: { ...task, picture: null }, wasLabelled });
  labelled += wasLabelled;
  waiting -= wasLabelled;
  byId("last").textContent = remark;
}

function label(name) {
  if (!isShown()) return;
  step(async () => {
    const body = JSON.stringify({ label: name });
    byId("last").textContent = "Not saved yet.";
    await call(`review/labels/${line[0].prediction_id}`, { method: "PUT", body });
    notify("");
    pass(true, `Saved: ${name ?? "none of the classes"}`);
  });
}

function skip() {
  if (line.length) step(() => pass(false, "Skipped."));
}

function undo() {
  if (!passed.size) return;
  step(async () => {
    const [id, { task, wasLabelled }] = [...passed].at(-1);
    if (wasLabelled) await call(`review/labels/${id}`, { method: "DELETE" });
    passed.delete(id);
    line.unshift(task);
    labelled -= wasLabelled;
    waiting += wasLabelled;
    byId("last").textContent = "Undone.";
  });
}

function onSearchKey(event) {
  const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (move) offer(marked + move);
  else if (event.key === "Enter" && query() && choices.length) label(choices[marked]);
  else if (event.key === "Escape") {
    byId("search").value = "";
    byId("search").blur();
    offer();
  } else return;
  event.preventDefault();
}

document.addEventListener("keydown", (event) => {
  if (session.needsKey || event.isComposing) return;
  if (event.target === byId("search")) return onSearchKey(event);
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  if (/^\d$/.test(key) && isShown()) {
    const name = hasOwnKeys(line[0]) ? line[0].classes.find((each) => each === key) : choices[key - 1];
    if (name !== undefined) label(name);
  } else if (key === "n") label(null);
  else if (key === "u") undo();
  else if (key === "s") skip();
  else if (key === "/") byId("search").focus();
  else return;
  event.preventDefault();
});

byId("search").oninput = () => offer();
byId("none").onclick = () => label(null);
byId("undo").onclick = undo;
byId("skip").onclick = skip;
byId("which").onchange = () => {
  byId("which").blur();
  if (session.needsKey) return;
  step(() => {
    line = [];
  });
};
session.ready = () => step(() => {});
askForKey();
