// Sign in, then show the page that the address names.

import { call } from "./api.js";
import { h } from "./dom.js";
import { onKey } from "./keys.js";
import { pause } from "./live.js";
import { signIn, waiting } from "./pages/sign-in.js";
import { empty } from "./parts/basics.js";
import { rememberPlace, restorePlace } from "./place.js";
import { silenceWarning, unlessLate } from "./pulse.js";
import { here, linkHere } from "./router.js";
import { PAGES } from "./sections.js";
import { session } from "./session.js";
import { markSection, shell } from "./shell.js";
import { applyTheme } from "./theme.js";

let current = new AbortController();
let signedIn = new AbortController();

/** End the requests of what is shown, and return the signal for what follows. */
function leave() {
  current.abort();
  current = new AbortController();
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  return current.signal;
}

function showPage() {
  rememberPlace();
  const signal = leave();
  const { section: path, id, parameters } = here();
  const section = PAGES.find((each) => each.path === path);
  const page = id ? section?.ids?.test(id) && section.one : section?.all;
  const main = document.querySelector("main");
  const missing = () => [h("div.card", empty("Not found", "No page has this address."))];
  document.title = `${page ? id || section.title : "Not found"} · Sandfleet`;
  markSection(path);
  // After a change of filter, the keyboard goes on where it was.
  const control = main.contains(document.activeElement) && document.activeElement.id;
  main.replaceChildren(...(page || missing)({ id, parameters, signal }));
  ((control && document.getElementById(control)) || main).focus({ preventScroll: true });
  restorePlace(main, signal, Boolean(control));
}

async function start(reason) {
  const signal = leave();
  signedIn.abort();
  signedIn = new AbortController();
  document.title = "Sandfleet";
  if (!session.token) {
    document.body.replaceChildren(signIn(reason));
    document.querySelector("input").focus();
    return;
  }
  while (!signal.aborted) {
    try {
      session.caller = await unlessLate(call("whoami", { signal }), () => document.body.replaceChildren(waiting("the server does not answer")));
    } catch (error) {
      if (!signal.aborted) document.body.replaceChildren(waiting(error.message));
      await pause(2000, signal);
      continue;
    }
    document.body.replaceChildren(...shell(), silenceWarning(signedIn.signal));
    return showPage();
  }
}

/** The link of `sandfleet dashboard` carries a token, which must not stay in the address bar. */
function takeTokenFromLink() {
  const token = here().parameters.get("token");
  if (!token) return false;
  history.replaceState(null, "", linkHere({ token: null }));
  session.use(token);
  return true;
}

applyTheme();
session.onchange = start;
addEventListener("keydown", onKey);
addEventListener("hashchange", () => takeTokenFromLink() || (session.caller && showPage()));
if (!takeTokenFromLink()) {
  if (!session.token) session.askOtherTabs();
  start();
}
