// The small pieces that all pages share.

import { h } from "../dom.js";
import { count, moment, plain, relative, sentence, words } from "../format.js";
import { link, linkTo } from "../router.js";

const MOST_ROWS = 500;

export const badge = (state) => h("span.badge", { "data-state": state }, words(state));
export const stateOf = (job) => (job.skipped ? "skipped" : job.state);
export const when = (time) => time && h("time", { datetime: time, title: moment(time) }, relative(time));
export const empty = (title, ...more) => h("div.empty", h("h3", title), more.length > 0 && h("p", more));
export const note = (tone, text) => text && h(`p.note.${tone}`, { "data-key": tone }, sentence(plain(text)));
export const idLink = (id) => id && h("a.mono", { href: linkTo(id) }, id);

/** Ids begin with a time, so their ends tell them apart. */
export const shortId = (id) => `${id.slice(0, 4)}…${id.slice(-8)}`;

/** The link by which a row of a table opens. */
export const rowLink = (id, text) => h(`a.row-link${text ? "" : ".mono"}`, { href: linkTo(id), title: id }, text || shortId(id));

export const nameLink = (section, name) => h("a.row-link", { href: link(`${section}/${name}`), title: name }, name);
export const code = (text) => h("pre.code", { tabindex: 0 }, plain(text));

/** Of `NAME@VERSION`. */
export function templateLink(pinned) {
  const [name, version] = pinned.split("@");
  return h("a", { href: link(`templates/${name}`, { version }) }, pinned);
}

export function heading(title, ...beside) {
  return h("div.heading", h("h1", title), beside);
}

/** The heading of one thing of a section. */
export function headingOf(section, title, state, actions) {
  const name = [h("a.crumb", { href: link(section) }, words(section)), title];
  return heading(name, badge(state), h("div.actions", actions));
}

export function card(title, ...content) {
  const [name, ...beside] = [title].flat();
  return h("section.card", { "data-key": name, "aria-label": name }, h("header", h("h2", name), beside), content);
}

/** `content(signal)` is made each time that it opens. The signal ends when it closes. */
export function fold(summary, content, open = false) {
  const body = h("div");
  let shown;
  function ontoggle({ target }) {
    shown?.abort();
    shown = new AbortController();
    body.replaceChildren(target.open ? h("div", content(shown.signal)) : "");
  }
  return h("details.fold", { ontoggle, open }, h("summary", summary), body);
}

export function foldedCard(title, pageSignal, content, open) {
  const details = fold(h("h2", title), (signal) => content(AbortSignal.any([pageSignal, signal])), open);
  details.className = "card";
  return details;
}

export function tiles(...all) {
  const tile = ([name, value, detail]) => h("div.card.tile", h("dt", name), h("dd", value), h("dd.faint", detail));
  return h("dl.tiles", all.map(tile));
}

/** Pairs of a name and a value. Those without a value are left out. */
export function facts(pairs) {
  const given = pairs.filter(([, value]) => value || value === 0);
  return h("dl.facts", given.map(([name, value]) => h("div", { "data-key": name }, h("dt", name), h("dd", value))));
}

/** Each links to the list of all that have it. */
export function labels(section, all, most = Infinity) {
  const pairs = Object.entries(all).map((pair) => pair.join("="));
  const chip = (label) => h("a.chip", { href: link(section, { label }), title: plain(label) }, plain(label));
  const more = pairs.length > most && h("span.faint", `+${pairs.length - most}`);
  return pairs.length > 0 && h("span.chips", pairs.slice(0, most).map(chip), more);
}

/** `parts` are pairs of a state and an amount. */
export function meter(parts, total, label) {
  const piece = ([state, amount]) =>
    amount > 0 && h("span", { "data-state": state, style: { width: `${(100 * amount) / (total || 1)}%` } });
  return h("div.meter", { role: "img", "aria-label": label, title: label }, parts.map(piece));
}

/** A column is its title, a function of a row, and perhaps a class. The columns may be a function of the rows. */
export function table(given, rows, key = (row) => row.id ?? row.name) {
  const columns = Array.isArray(given) ? given : given(rows);
  const head = columns.map(([title, , kind]) => h("th", { class: kind, scope: "col" }, title));
  const cells = (row) => columns.map(([, cell, kind]) => h("td", { class: kind }, cell(row)));
  const body = rows.map((row) => h("tr", { "data-key": key(row), onclick: openRow }, cells(row)));
  return h("div.scroll", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

/** `advice` is the command that lists them all. */
export function capped(columns, rows, advice, key = () => null) {
  const rest = rows.length - MOST_ROWS;
  return [
    rows.length > 0 && table(columns, rows.slice(0, MOST_ROWS), key),
    rest > 0 && h("p.note", `${count(rest)} more are not shown. `, h("code", advice), " lists them all."),
  ];
}

function openRow({ target, currentTarget }) {
  if (target.closest("a, button") || !getSelection().isCollapsed) return;
  const link = currentTarget.querySelector("a.row-link");
  link?.focus({ preventScroll: true }); // so that Back returns to this row
  link?.click();
}
