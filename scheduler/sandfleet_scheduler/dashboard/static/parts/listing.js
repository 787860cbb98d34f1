// A list that the server filters and pages. Its filters are in the address.

import { call } from "../api.js";
import { h } from "../dom.js";
import { moment, plain, words } from "../format.js";
import { live } from "../live.js";
import { linkHere } from "../router.js";
import { empty, table } from "./basics.js";

const PAGE = 50;
// One request looks at up to 20,000 jobs, so this reaches past the million that a tenant may queue by default.
const MOST_REQUESTS = 60;
const FILTERS = ["state", "export", "label", "search", "ended_since"];
// Filters that are shown as chips, each with its text.
const CHIPS = { label: (text) => text, search: (text) => `“${text}”`, ended_since: (time) => `Ended since ${moment(time)}` };

/** Read on until `most` rows are found, since the server's pages can be short or empty while more follow. */
export async function gather(path, { cursor, ...filter }, most, signal, field = path) {
  const rows = [];
  // The server sends all templates, whatever the search.
  const wanted = (row) => path !== "templates" || row.name.includes(filter.search?.trim().toLowerCase() ?? "");
  for (let requests = 0; requests < MOST_REQUESTS && rows.length < most; requests += 1) {
    const page = await call(path, { ...filter, cursor, limit: most - rows.length, signal });
    rows.push(...page[field].filter(wanted));
    if (!(cursor = page.next)) break;
  }
  return { rows, next: cursor };
}

/** Links that set parameters. An option is its name, the parameters that it sets, and whether it is chosen. */
export function choices(title, options) {
  const option = ([name, changes, chosen]) => h("a", { id: `${title} ${name}`.replaceAll(" ", "-"), href: linkHere(changes), "aria-current": chosen && "true" }, name);
  return h("nav.choice", { "aria-label": title }, options.map(option));
}

/** For one parameter. `options` are pairs of a value and its name. */
export const choice = (parameter, options, chosen) =>
  choices(words(parameter), options.map(([value, name]) => [name, { [parameter]: value }, value === chosen]));

function stateChoice(parameters, states, heldArtifacts) {
  const [state, verdict] = [parameters.get("state"), parameters.get("export")];
  return choices("State", [
    ["All", { state: null, export: null }, !state && !verdict],
    ...[...new Set([...states, state].filter(Boolean))].map((each) => [words(plain(each)), { state: each, export: null }, each === state]),
    ...(heldArtifacts ? [["Artifacts held", { state: null, export: "held" }, verdict === "held"]] : []),
  ]);
}

/** A list with `states` is of jobs or sandboxes, which have labels. */
export function filters(parameters, states, heldArtifacts) {
  const title = states ? "Filter by text or label=value" : "Filter by name";
  const input = h("input", { id: "filter", placeholder: title, "aria-label": title, maxlength: 1300, required: true, autocomplete: "off" });
  function onsubmit(event) {
    event.preventDefault();
    const text = input.value.trim();
    const label = states && text.match(/^([^=]+?)\s*=\s*(.*)$/s)?.slice(1).join("=");
    location.hash = linkHere(label ? { label: [...new Set([...parameters.getAll("label"), label])] } : { search: text });
  }
  const chips = Object.entries(CHIPS).map(([name, text]) =>
    parameters.getAll(name).map((value, _, all) => {
      const href = linkHere({ [name]: all.filter((other) => other !== value) });
      return h("a.chip.chosen", { href, title: "Remove this filter" }, plain(text(value)), " ×");
    }),
  );
  return h("div.filters", states && stateChoice(parameters, states, heldArtifacts), chips, h("form", { onsubmit }, input));
}

/** `kind` names both the route and the list in its answer. `hint()` says how to make the first one. */
export function listing(kind, columns, { parameters, signal }, hint, fixed = {}) {
  const cursor = parameters.get("cursor");
  const filter = { ...Object.fromEntries(FILTERS.map((name) => [name, parameters.get(name)])), label: parameters.getAll("label") };

  function nothing(next) {
    if (next) return empty(`None of the newer ${kind} match`, "Older ones may.");
    if (cursor) return empty(`No older ${kind}`);
    if (!FILTERS.some((name) => parameters.has(name))) return empty(`No ${kind} yet`, hint());
    const href = linkHere(Object.fromEntries(FILTERS.map((name) => [name, null])));
    return empty(`No ${kind} match`, h("a", { href }, "Clear the filters"));
  }

  const draw = ({ rows, next }) => [
    h("div.card", rows.length ? table(columns, rows) : nothing(next)),
    (cursor || next) &&
      h(
        "nav.actions",
        { "aria-label": "Pages" },
        cursor && h("a.button", { href: linkHere({}) }, "Newest"),
        next && h("a.button", { href: linkHere({ cursor: next }) }, "Older"),
      ),
  ];
  return live(signal, () => gather(kind, { ...filter, ...fixed, cursor }, PAGE, signal), draw);
}
