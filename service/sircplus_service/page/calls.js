// Both pages' calls to the service, their key and their notice. URLs are relative, for proxies.

const CHECK_EVERY_MS = 2000;
const HUNG_AFTER_MS = 8000;
const UNREACHABLE = "The service cannot be reached.";

// The service words its errors for programmers.
const FOR_PEOPLE = {
  unsupported_format:
    "This file is not a picture that can be read. Try a JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC.",
  bad_image: "This picture is empty, damaged or incomplete. Try saving it again.",
  image_too_large: "This picture is too large. Try a smaller copy.",
  body_too_large: "This file is too large. Try a smaller copy.",
  overloaded: "The service is busy. Try again in a moment.",
  timeout: "The service took too long. Try again in a moment.",
  upload_timeout: "The upload took too long. Check the connection, and try again.",
  review_folder_failed: "The service cannot use its review folder. Its disk may be full.",
  unauthorized: "The key was refused.",
};

export const byId = (id) => document.getElementById(id);

// `ready` is called when a key is given, and when the service has come back.
export const session = { key: "", needsKey: false, ready: () => {} };

const inFlight = new Set();
let isDown = false;
let isWatching = false;

export class Failure extends Error {
  constructor(message, status, body) {
    super(message);
    Object.assign(this, { status, body });
  }
}

// Gives the body, as JSON or as a blob, or throws a Failure whose message can be shown.
export async function call(path, { as = "json", ...options } = {}) {
  const sent = session.key;
  const headers = sent ? { Authorization: `Bearer ${sent}` } : {};
  const control = new AbortController();
  inFlight.add(control);
  watch();
  try {
    const response = await fetch(path, { ...options, headers, signal: control.signal });
    if (response.ok) return response.status === 204 ? null : await response[as]();
    if (response.status === 401 && sent === session.key) askForKey();
    throw await refusal(response);
  } catch (error) {
    if (error instanceof Failure) throw error;
    // A browser reports a file that it cannot read just as it reports a lost connection.
    const reachable = !control.signal.aborted && (await check());
    throw new Failure(reachable ? "The file cannot be read, or the connection broke." : UNREACHABLE);
  } finally {
    inFlight.delete(control);
  }
}

async function refusal(response) {
  const body = await response.json().catch(() => null); // a proxy's error may be HTML
  if (!body?.code && response.status > 500 && !(await check())) return new Failure(UNREACHABLE);
  const code = body?.code ?? { 413: "body_too_large" }[response.status];
  const otherwise =
    response.status < 500
      ? (body?.error ?? `The request was refused, with status ${response.status}.`)
      : "The service failed. Try again, and if it fails again tell whoever runs it.";
  return new Failure(FOR_PEOPLE[code] ?? otherwise, response.status, body);
}

// A live service ends every request in time, however slow its model. A hung one ends none.
async function watch() {
  if (isWatching) return;
  isWatching = true;
  do {
    await new Promise((resolve) => setTimeout(resolve, CHECK_EVERY_MS));
    if (inFlight.size || isDown) await check();
  } while (inFlight.size || isDown);
  isWatching = false;
}

async function check() {
  const reachable = await fetch("healthz", { signal: AbortSignal.timeout(HUNG_AFTER_MS) }).then(
    (response) => response.status < 500 || response.headers.get("content-type") === "application/json",
    () => false,
  );
  if (!reachable) {
    for (const control of inFlight) control.abort();
    notify(`${UNREACHABLE} This notice goes when it is back.`);
  } else if (isDown) {
    notify("");
    queueMicrotask(session.ready);
  }
  isDown = !reachable;
  return reachable;
}

export function notify(message) {
  if (byId("notice").textContent !== message) byId("notice").textContent = message;
}

export function askForKey() {
  session.needsKey = true;
  notify(session.key ? "That key was refused." : "");
  byId("key-form").hidden = false;
  byId("key").select();
}

byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  // A header carries bytes: one character for each byte of the key's UTF-8.
  session.key = String.fromCharCode(...new TextEncoder().encode(byId("key").value.trim()));
  session.needsKey = false;
  byId("key-form").hidden = true;
  if (!isDown) notify("");
  session.ready();
};
