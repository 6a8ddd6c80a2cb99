// Chooses the page for the URL, and asks for the key when the service wants one.

import { key, KeyNeeded } from "./api.js";
import { h, problem, visible } from "./dom.js";
import { listPage } from "./list.js";
import { here } from "./place.js";
import { rolloutPage } from "./rollout.js";

const main = document.getElementById("page");
const forget = document.getElementById("forget");
let current = null;

async function load() {
  current?.stop.abort();
  const { rollout, params } = here();
  const page = (current = { rollout, stop: new AbortController() });
  const { signal } = page.stop;
  document.title = rollout ? `${rollout} · turnbridge` : "turnbridge";
  document.getElementById("crumb").textContent = visible(rollout ?? "Inspector");
  forget.hidden = !key.get();
  main.ariaBusy = "true";
  try {
    const { element, go } = await (rollout ? rolloutPage(rollout, signal) : listPage(params, signal));
    signal.throwIfAborted();
    main.replaceChildren(element);
    page.go = go;
    go?.();
  } catch (error) {
    if (signal.aborted) return;
    main.replaceChildren(error instanceof KeyNeeded ? keyForm() : problem(error));
    main.querySelector("input")?.focus();
  }
  main.ariaBusy = "false";
}

function keyForm() {
  const input = h("input", { type: "password", required: true, autocomplete: "off", "aria-label": "Operator's key" });
  const onsubmit = (event) => {
    event.preventDefault();
    key.set(input.value.trim());
    load();
  };
  const wasRefused = Boolean(key.get());
  key.forget();
  forget.hidden = true;
  return h(
    "form.key",
    { onsubmit },
    h("h1", "Operator's key"),
    h("p", "Enter the service's --api-key. It is kept in this tab only."),
    wasRefused && problem({ message: "The service refused that key." }),
    input,
    h("button.primary", "Open"),
  );
}

addEventListener("hashchange", () => (current.go && current.rollout === here().rollout ? current.go() : load()));
document.getElementById("refresh").addEventListener("click", load);
forget.addEventListener("click", () => {
  key.forget();
  load();
});
load();
