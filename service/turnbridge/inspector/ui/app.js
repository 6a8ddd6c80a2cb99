// Chooses the page for the URL, and asks for the key when the service wants one.

import { connection, key } from "./api.js";
import { h, hideTip, problem, visible } from "./dom.js";
import { listPage } from "./list.js";
import { here, memory } from "./place.js";
import { rolloutPage } from "./rollout.js";

const main = document.getElementById("page");
const forget = document.getElementById("forget");
let current = null;

/** A page is an `element`, and a `go` that moves it to the URL's place. */
async function load() {
  current?.stop.abort();
  const { rollout } = here();
  const page = (current = { rollout, stop: new AbortController() });
  const { signal } = page.stop;
  document.title = rollout ? `${rollout} · turnbridge` : "turnbridge";
  document.getElementById("crumb").textContent = visible(rollout ?? "Inspector");
  forget.hidden = !key.get();
  main.ariaBusy = "true";
  try {
    const { element, go } = rollout ? await rolloutPage(rollout, signal) : listPage(signal);
    signal.throwIfAborted();
    show(element);
    page.go = go;
    go?.();
  } catch (error) {
    if (!signal.aborted) show(problem(error, load));
  }
}

function show(element) {
  hideTip();
  main.replaceChildren(element);
  main.ariaBusy = "false";
}

function askForKey() {
  current.stop.abort();
  current.go = null;
  const input = h("input", { type: "password", required: true, autocomplete: "off", "aria-label": "Operator's key" });
  const onsubmit = (event) => {
    event.preventDefault();
    key.set(input.value.trim());
    load();
  };
  const refusal = key.get() && problem({ message: "The service refused that key." });
  key.forget();
  forget.hidden = true;
  const hint = h("p", "Enter the service's --api-key. It is kept in this tab only.");
  show(h("form.key", { onsubmit }, h("h1", "Operator's key"), hint, refusal, input, h("button.primary", "Open")));
  input.focus();
}

function refresh() {
  Object.assign(memory(), { page: null, overview: null });
  load();
}

addEventListener("hashchange", () => {
  hideTip();
  if (current.go && current.rollout === here().rollout) current.go();
  else load();
});
connection.addEventListener("unauthorized", askForKey);
connection.addEventListener("slow", () => (document.getElementById("slow").hidden = false));
connection.addEventListener("quick", () => (document.getElementById("slow").hidden = true));
document.getElementById("refresh").addEventListener("click", refresh);
forget.addEventListener("click", () => {
  key.forget();
  refresh();
});
load();
