// Pages that list several kinds at once: what a search finds, and what a tile of the overview counts.

import { h } from "../dom.js";
import { count, plain, words } from "../format.js";
import { live } from "../live.js";
import { card, empty, heading, note, table } from "../parts/basics.js";
import { gather } from "../parts/listing.js";
import { link } from "../router.js";
import { BATCH_COLUMNS } from "./batches.js";
import { jobColumns } from "./jobs.js";
import { SANDBOX_COLUMNS } from "./sandboxes.js";
import { TEMPLATE_COLUMNS } from "./templates.js";
import { VOLUME_COLUMNS } from "./volumes.js";

const MOST = 25;
const COLUMNS = { jobs: jobColumns, sandboxes: SANDBOX_COLUMNS, batches: BATCH_COLUMNS, volumes: VOLUME_COLUMNS, templates: TEMPLATE_COLUMNS };

function lists(kinds, filter, signal, nothing, once) {
  const load = () => Promise.all(kinds.map((kind) => gather(kind, filter, MOST, signal)));
  function list({ rows, next }, place) {
    const kind = kinds[place];
    const rest = next && h("div.actions", h("a", { href: link(kind, { ...filter, cursor: next }) }, `More ${kind}`));
    const title = [words(kind), h("span.faint", next ? `the newest ${count(rows.length)}` : count(rows.length)), rest];
    return (rows.length > 0 || next) && card(title, table(COLUMNS[kind], rows));
  }
  function draw(found) {
    const cards = found.map(list);
    return cards.some(Boolean) ? cards : h("div.card", nothing());
  }
  return live(signal, load, draw, () => once);
}

export function search({ parameters, signal }) {
  const text = parameters.get("q")?.trim() ?? "";
  const nothing = () => empty("Nothing found", "Give a part of an id, a name or a label, or a whole label as NAME=VALUE.");
  return [
    heading(`Search for “${plain(text)}”`),
    lists(Object.keys(COLUMNS), { search: text }, signal, nothing, true),
    note("faint", "a job that has been archived is found only by its whole id"),
  ];
}

const work = (title, state) => (page) => [
  heading(title),
  lists(["jobs", "sandboxes"], { state }, page.signal, () => empty(`Nothing is ${state}`), false),
];

export const waiting = work("Queued, held or suspended", "waiting");
export const running = work("Running", "running");
