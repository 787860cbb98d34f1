// Keyboard shortcuts.

import { h } from "./dom.js";
import { facts } from "./parts/basics.js";
import { openDialog } from "./parts/dialog.js";
import { link } from "./router.js";
import { SECTIONS } from "./sections.js";
import { session } from "./session.js";
import { switchTheme } from "./theme.js";

function moveBy(step) {
  const rows = [...document.querySelectorAll("main a.row-link")];
  rows[Math.max(rows.indexOf(document.activeElement) + step, 0)]?.focus();
}

export function showShortcuts() {
  const row = (keys, what) => [what, keys.map((key) => h("kbd", key))];
  const rows = [
    ...SECTIONS.map(({ key, title }) => row(["g", key], title)),
    ...Object.entries(KEYS).map(([key, [what]]) => row([key], what)),
  ];
  openDialog("Keyboard shortcuts", facts(rows));
}

const KEYS = {
  "/": ["Search", () => document.querySelector("#find").focus()],
  j: ["Next row", () => moveBy(1)],
  k: ["Previous row", () => moveBy(-1)],
  t: ["Light or dark", switchTheme],
  "?": ["This list", showShortcuts],
};

let previous;

export function onKey(event) {
  if (event.target.id === "find" && event.key === "Escape") event.target.blur();
  const typing = event.target.closest("input:not([type=checkbox]), select, textarea, dialog");
  if (!session.caller || typing || event.ctrlKey || event.metaKey || event.altKey) return;
  const section = previous === "g" && SECTIONS.find(({ key }) => key === event.key);
  previous = event.key;
  if (section) location.hash = link(section.path);
  else if (Object.hasOwn(KEYS, event.key)) KEYS[event.key][1]();
  else return;
  event.preventDefault();
}
