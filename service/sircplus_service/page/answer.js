// One image's card. Whatever comes from a file or a bundle is set as text, never as markup.

const ACCEPTED = "The confidence reaches the threshold, so the prediction can be used.";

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

export function newCard(file) {
  const card = fromTemplate("card");
  write(card, { file: file.name });
  const image = card.querySelector("img");
  image.onload = image.onerror = ({ type }) => {
    URL.revokeObjectURL(image.src);
    if (type === "error") image.replaceWith("No preview");
    else image.classList.toggle("tiny", image.naturalWidth < 72);
  };
  image.src = URL.createObjectURL(file);
  return card;
}

export function showCommand(card, name, url, withKey) {
  const quoted = (text) =>
    /^[\w@./:-]+$/.test(text) ? text : `'${text.replaceAll("'", `'\\''`)}'`;
  const key = withKey ? ' -H "Authorization: Bearer $API_KEY"' : "";
  write(card, { curl: `curl${key} --data-binary ${quoted(`@${name}`)} ${quoted(url)}` });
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
