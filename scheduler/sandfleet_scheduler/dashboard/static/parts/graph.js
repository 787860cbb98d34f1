// The jobs of a batch that wait for each other, in columns from left to right.

import { call } from "../api.js";
import { h, svg } from "../dom.js";
import { count, plain, words } from "../format.js";
import { live } from "../live.js";
import { linkTo } from "../router.js";
import { card, shortId, stateOf } from "./basics.js";

const MOST_READ = 500;
const MOST_IN_COLUMN = 12;
const MOST_COLUMNS = 40;
const [WIDTH, HEIGHT, ACROSS, DOWN] = [184, 46, 240, 56];
// Where a column is too long, these are the last to be left out.
const URGENT = ["errored", "failed", "timed_out", "held", "running"];

/** From jobs that are newest first: the latest of each name, and what those need. Parents come first. */
function current(jobs) {
  const [names, needed, kept] = [new Set(), new Set(), []];
  const replaced = new Set(jobs.filter(({ name }) => name && (names.has(name) || !names.add(name))).map(({ id }) => id));
  for (const job of jobs) {
    const wanted = job.name ? !replaced.has(job.id) : job.needs.length > 0 && !job.needs.some((id) => replaced.has(id));
    if (!wanted && !needed.has(job.id)) continue;
    kept.push({ ...job, replaced: replaced.has(job.id) });
    for (const id of job.needs) needed.add(id);
  }
  return kept.reverse();
}

/** A job stands one column to the right of its last parent. */
function inColumns(jobs) {
  const depths = new Map();
  for (const { id, needs } of jobs) depths.set(id, needs.reduce((most, parent) => Math.max(most, (depths.get(parent) ?? -1) + 1), 0));
  return Object.values(Object.groupBy(jobs, ({ id }) => depths.get(id)));
}

/** The boxes of one column. The last may stand for many jobs. */
function boxes(jobs) {
  if (jobs.length <= MOST_IN_COLUMN) return jobs.map((job) => [job]);
  const rank = ({ state }) => (URGENT.includes(state) ? URGENT.indexOf(state) : URGENT.length);
  const shown = new Set(jobs.toSorted((a, b) => rank(a) - rank(b)).slice(0, MOST_IN_COLUMN - 1));
  return [...jobs.filter((job) => shown.has(job)).map((job) => [job]), jobs.filter((job) => !shown.has(job))];
}

function node({ jobs, x, y }) {
  const style = { left: `${x}px`, top: `${y}px`, width: `${WIDTH}px`, height: `${HEIGHT}px` };
  if (jobs.length > 1) {
    const states = [...Map.groupBy(jobs, stateOf)].map(([state, all]) => `${words(state)} ${count(all.length)}`).join(", ");
    return h("div.node", { style, title: states, "data-state": "many" }, h("b", `${count(jobs.length)} more`), h("span", states));
  }
  const [job] = jobs;
  const name = job.name ? plain(job.name) : shortId(job.id);
  const attributes = { style, href: linkTo(job.id), title: name, "data-key": job.id, "data-state": stateOf(job) };
  return h("a.node", attributes, h("b", name), " ", h("span", words(stateOf(job)), job.replaced && ", in an earlier run"));
}

function curve(from, to) {
  const [left, top, right, bottom] = [from.x + WIDTH, from.y + HEIGHT / 2, to.x, to.y + HEIGHT / 2];
  const bend = (ACROSS - WIDTH) / 2;
  if (to.x - from.x === ACROSS) return `M${left} ${top}C${left + bend} ${top} ${right - bend} ${bottom} ${right} ${bottom}`;
  // It passes between the rows, where it cannot be taken for an edge of the boxes on its way.
  const lane = from.y + (HEIGHT + DOWN) / 2;
  const out = `M${left} ${top}C${left + bend} ${top} ${left + bend} ${lane} ${left + 2 * bend} ${lane}`;
  return `${out}H${right - 2 * bend}C${right - bend} ${lane} ${right - bend} ${bottom} ${right} ${bottom}`;
}

function draw({ jobs: all, next }) {
  if (!all.some(({ needs }) => needs.length)) return null;
  const columns = inColumns(current(all));
  const placed = columns
    .slice(0, MOST_COLUMNS)
    .flatMap((column, across) => boxes(column).map((jobs, down) => ({ jobs, x: across * ACROSS, y: down * DOWN })));
  if (!placed.length) return null;
  const boxOf = new Map(placed.flatMap((box) => box.jobs.map(({ id }) => [id, box])));
  const edges = placed.flatMap((box) => {
    const parents = new Set(box.jobs.flatMap(({ needs }) => needs.map((id) => boxOf.get(id))));
    return [...parents].filter(Boolean).map((parent) => svg("path", { d: curve(parent, box) }));
  });
  const width = Math.max(...placed.map(({ x }) => x)) + WIDTH;
  const height = Math.max(...placed.map(({ y }) => y)) + HEIGHT;
  const limits = [next && `of the newest ${count(all.length)} jobs`, columns.length > MOST_COLUMNS && `the first ${MOST_COLUMNS} stages`];
  const style = { width: `${width}px`, height: `${height}px` };
  return card(
    ["Graph", h("span.faint", limits.filter(Boolean).join(" · "))],
    h("div.scroll.padded", h("div.graph", { style }, svg("svg", { width, height, "aria-hidden": "true" }, edges), placed.map(node))),
  );
}

export function graph(batch, signal) {
  const region = live(signal, () => call("jobs", { batch, limit: MOST_READ, signal }), draw);
  region.classList.add("optional");
  return region;
}
