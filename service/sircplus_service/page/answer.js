// One image's card. Whatever comes from a file or a bundle is set as text, never as markup.

const ACCEPTED = "Confident enough to be used. An accepted answer can still be wrong.";

// A higher score is always safer, which a name like "entropy" would turn upside down.
const PLAIN_NAMES = {
  msp: "certainty (msp)",
  doctor: "certainty (doctor)",
  entropy: "certainty (entropy)",
  gen: "certainty (gen)",
  knn: "nearness (knn)",
  residual: "typicality (residual)",
  mahalanobis: "nearness (mahalanobis)",
  second_vote: "second opinion agrees",
  second_nearness: "familiar to the second opinion",
  known_outliers: "unlike the outliers",
  known_direction: "away from the outliers",
};

export function element(tag, properties = {}) {
  return Object.assign(document.createElement(tag), properties);
}

export function percent(share) {
  return `${Number((100 * share).toFixed(1))}%`;
}

function fromTemplate(id) {
  return document.getElementById(id).content.firstElementChild.cloneNode(true);
}

function write(parent, texts) {
  for (const [name, text] of Object.entries(texts)) {
    parent.querySelector(`.${name}`).textContent = text;
  }
}

// `marks` maps a class name to its place on the track, from 0 to 1.
function row(name, value, marks, title = name) {
  const line = Object.assign(fromTemplate("row"), { title });
  write(line, { name, value });
  for (const [className, share] of Object.entries(marks)) {
    const mark = element("i", { className });
    mark.style.setProperty("--at", `${100 * share}%`);
    line.querySelector(".track").append(mark);
  }
  return line;
}

// The service gives the place of the common threshold only, and a class may have its own.
function rankRows(answer, model) {
  const rank = (share) => `${Math.floor(100 * share)}%`;
  const common = model?.threshold === answer.threshold;
  const threshold = common ? { refused: model.threshold_percentile } : {};
  const confidence = row("confidence", rank(answer.percentile), {
    ...threshold,
    dot: answer.percentile,
  });
  confidence.classList.add("confidence");
  const comparison = answer.confidence >= answer.threshold ? "≥" : "<";
  const caption = element("p", {
    className: "caption",
    textContent:
      `Confidence ${answer.confidence.toFixed(2)} ${comparison} ` +
      `threshold ${answer.threshold.toFixed(2)}${common ? " (the line)" : ""}.`,
  });
  const scores = Object.entries(answer.scores).map(([name, value]) => {
    const share = answer.percentiles[name];
    const title = `${name} = ${value?.toPrecision(4)}`;
    return row(PLAIN_NAMES[name] ?? name, rank(share), { dot: share }, title);
  });
  return [confidence, ...scores, caption];
}

function chanceSentence({ chance_right: chance, prediction }) {
  if (chance === null) return "";
  const share = chance > 0.999 ? "over 99.9%" : chance < 0.001 ? "under 0.1%" : percent(chance);
  return `The chance that “${prediction.label}” is right is ${share}.`;
}

function finish(card, outcome, texts, body) {
  card.dataset.outcome = outcome;
  card.removeAttribute("aria-busy");
  write(card, { ...texts, json: body ? JSON.stringify(body, null, 2) : "" });
  card.querySelector("details").hidden = false;
}

export function newCard(name) {
  const card = fromTemplate("card");
  write(card, { file: name });
  const copy = card.querySelector(".copy");
  copy.onclick = () => {
    // navigator.clipboard is missing on plain HTTP, which is how a service is first tried.
    getSelection().selectAllChildren(card.querySelector(".curl"));
    if (document.execCommand("copy")) copy.textContent = "Copied";
  };
  return card;
}

// Whether the browser can show this file.
export async function showPicture(card, file) {
  const image = element("img", { alt: "", src: URL.createObjectURL(file) });
  const shown = await image.decode().then(() => true, () => false);
  URL.revokeObjectURL(image.src);
  image.classList.toggle("tiny", image.naturalWidth < 72);
  card.querySelector(".picture").replaceChildren(shown ? image : "No preview");
  return shown;
}

// A sample is not among the user's files, so its command fetches it.
export function showCommand(card, { name, url }, withKey) {
  const quoted = (text) =>
    /^[\w@./:-]+$/.test(text) ? text : `'${text.replaceAll("'", `'\\''`)}'`;
  const whole = (path) => quoted(new URL(path, document.baseURI).href);
  const key = withKey ? ' -H "Authorization: Bearer $API_KEY"' : "";
  const source = url ? `curl -s ${whole(url)} | ` : "";
  const how = [
    url ? "" : "Run it in the folder that holds the file.",
    withKey ? "First put your key in the variable: export API_KEY=your-key" : "",
  ];
  write(card, {
    curl: `${source}curl${key} --data-binary ${quoted(`@${url ? "-" : name}`)} ${whole("v1/predict")}`,
    how: how.join(" ").trim(),
  });
}

export function showAnswer(card, answer, model) {
  const accepted = answer.decision === "accept";
  const texts = {
    verdict: accepted ? "✓ Accept" : "✕ Reject",
    headline: accepted ? answer.prediction.label : answer.reason.replace("_", " "),
    reason: answer.explanation ?? ACCEPTED,
    chance: chanceSentence(answer),
  };
  finish(card, answer.decision, texts, answer);
  const classes = answer.top_k.map(({ label, probability }) =>
    row(label, percent(probability), { bar: probability }),
  );
  card.querySelector(".classes").append(...classes);
  card.querySelector(".ranks").append(...rankRows(answer, model));
  card.querySelector(".figures").hidden = false;
}

export function showError(card, message, body) {
  finish(card, "error", { verdict: "! Error", headline: "no answer", reason: message }, body);
}
