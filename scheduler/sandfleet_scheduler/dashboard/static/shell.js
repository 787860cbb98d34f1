// What stands around every page: navigation, search and the signed-in tenant.

import { h, svg } from "./dom.js";
import { showShortcuts } from "./keys.js";
import { link, linkTo } from "./router.js";
import { SECTIONS } from "./sections.js";
import { session } from "./session.js";
import { switchTheme } from "./theme.js";

function find(event) {
  event.preventDefault();
  const input = event.target.elements.find;
  const text = input.value.trim();
  if (!text) return;
  input.value = "";
  input.blur();
  location.hash = linkTo(text) ?? link("search", { q: text });
}

const halfMoon = () =>
  svg(
    "svg",
    { viewBox: "0 0 16 16", width: 14, height: 14, "aria-hidden": "true" },
    svg("circle", { cx: 8, cy: 8, r: 7, fill: "none", stroke: "currentColor", "stroke-width": 1.5 }),
    svg("path", { d: "M8 1a7 7 0 0 1 0 14z", fill: "currentColor" }),
  );

export const brand = () => [h("img", { src: "icon.svg", alt: "", width: 22, height: 22 }), "Sandfleet"];

export function shell() {
  const { tenant, roles, operator } = session.caller;
  const tool = (label, onclick, sign) => h("button.quiet", { onclick, title: label, "aria-label": label }, sign);
  return [
    h("button.skip", { onclick: () => document.querySelector("main").focus() }, "Skip to the content"),
    h(
      "header.top",
      h("a.brand", { href: link("") }, brand()),
      h("nav", { "aria-label": "Sections" }, SECTIONS.map(({ path, title }) => h("a", { href: link(path) }, title))),
      h(
        "form.find",
        { role: "search", onsubmit: find },
        h("input", {
          id: "find",
          placeholder: "Id, name or label",
          "aria-label": "Search",
          autocomplete: "off",
          maxlength: 1300,
        }),
        h("kbd", "/"),
      ),
      h("span.caller", { title: `${tenant}: ${roles.join(", ")}` }, h("b", tenant), " ", operator ? "operator" : roles.join(", ")),
      h(
        "div.tools",
        tool("Light or dark", switchTheme, halfMoon()),
        tool("Keyboard shortcuts", showShortcuts, "?"),
        h("button.quiet", { onclick: () => session.signOut() }, "Sign out"),
      ),
    ),
    h("main.stack", { tabindex: -1 }),
  ];
}

export function markSection(path) {
  for (const item of document.querySelectorAll(".top nav a")) item.ariaCurrent = item.hash === link(path) ? "page" : null;
}
