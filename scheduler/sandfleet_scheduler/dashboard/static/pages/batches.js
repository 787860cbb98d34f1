// The list of batches, and one batch.

import { call } from "../api.js";
import { h } from "../dom.js";
import { count, moment, plain, plural, words } from "../format.js";
import { live } from "../live.js";
import { badge, card, heading, headingOf, meter, note, rowLink, when } from "../parts/basics.js";
import { action } from "../parts/dialog.js";
import { graph } from "../parts/graph.js";
import { filters, listing } from "../parts/listing.js";
import { scores } from "../parts/scores.js";
import { linkHere } from "../router.js";
import { FINAL_STATES, jobList, OPEN_STATES } from "./jobs.js";

const sum = ({ counts }, states) => states.reduce((total, state) => total + (counts[state] ?? 0), 0);
const done = (batch) => `${count(sum(batch, FINAL_STATES))} of ${count(batch.total)}`;
const present = ({ counts }) =>
  [...FINAL_STATES, ...OPEN_STATES.toReversed()].filter((state) => counts[state]).map((state) => [state, counts[state]]);

function progress(batch) {
  const parts = present(batch);
  const label = parts.map(([state, number]) => `${words(state)} ${count(number)}`).join(", ");
  return meter(parts.filter(([state]) => state !== "queued"), batch.total, label || "No jobs");
}

export const BATCH_COLUMNS = [
  ["Batch", (batch) => h("div.clip", rowLink(batch.id, batch.name && plain(batch.name)))],
  ["State", (batch) => badge(batch.state)],
  ["Progress", progress, "fill"],
  ["Ended", done, "number"],
  ["Succeeded", (batch) => count(sum(batch, ["succeeded"])), "number"],
  ["Created", (batch) => when(batch.created_at), "number"],
];

export function batches(page) {
  const hint = () => ["Run many jobs as one with ", h("code", "sandfleet batch jobs.jsonl --out results.jsonl")];
  return [heading("Batches", h("div.actions", filters(page.parameters))), listing("batches", BATCH_COLUMNS, page, hint)];
}

function earlierRuns({ replaced }, listed) {
  const toggle = h("a", { id: "earlier", href: linkHere({ earlier: listed ? null : "yes" }) }, listed ? "Hide from the list" : "Show in the list");
  return replaced > 0 && h("li.aside", `${plural(replaced, "earlier run")} not counted. `, toggle);
}

function summary(batch, earlier) {
  const cancel = {
    title: "Cancel batch",
    effect: "All its unfinished jobs will be cancelled. The results so far are kept.",
    path: `batches/${batch.id}/cancel`,
  };
  const about = [`${done(batch)} ended`, batch.concurrency && `${count(batch.concurrency)} at once`, `created ${moment(batch.created_at)}`];
  const entry = ([state, number]) => h("li", { "data-state": state }, words(state), " ", h("b", count(number)));
  const title = batch.name ? h("span", { title: batch.id }, plain(batch.name)) : h("span.mono", batch.id);
  return [
    headingOf("batches", title, batch.state, batch.state === "running" && action("submit", cancel)),
    note(batch.state === "stopped" ? "bad" : "neutral", batch.reason),
    card(
      ["Progress", h("span.faint", about.filter(Boolean).join(" · "))],
      h("div.padded.stack", progress(batch), h("ul.legend", present(batch).map(entry), earlierRuns(batch, earlier))),
    ),
  ];
}

export function batch(page) {
  const { id, parameters, signal } = page;
  const earlier = parameters.has("earlier");
  const hint = () => "Jobs leave this list once they are archived.";
  const list = h("div.stack.after-found", scores(page), graph(id, signal), jobList(page, hint, { batch: id, counted: !earlier }));
  return [live(signal, () => call(`batches/${id}`, { signal }), (found) => summary(found, earlier)), list];
}
