// The list of sandboxes, and one sandbox. Looking at one does not wake it.

import { call } from "../api.js";
import { h } from "../dom.js";
import { duration, moment, shape } from "../format.js";
import { live } from "../live.js";
import { badge, card, facts, heading, headingOf, labels, note, rowLink, when } from "../parts/basics.js";
import { action } from "../parts/dialog.js";
import { filters, listing } from "../parts/listing.js";
import { events } from "../parts/records.js";
import { advice, heldChange, networkText, verdicts } from "../review/holds.js";
import { submitted } from "../review/spec.js";
import { machineFacts } from "./job.js";

const STATES = ["held", "queued", "running", "frozen", "lost", "destroyed"];
export const SANDBOX_COLUMNS = [
  ["Sandbox", (box) => rowLink(box.id)],
  ["State", (box) => [badge(box.state), box.held_change && !box.held_change.verdict && h("span.faint", " change held")]],
  ["Labels", (box) => labels("sandboxes", box.labels, 3), "fill"],
  ["Template", (box) => box.template.split("@")[0]],
  ["Size", shape],
  ["Worker", (box) => box.worker],
  ["Created", (box) => when(box.created_at), "number"],
  ["Expires", (box) => !box.finished_at && when(box.expires_at), "number"],
];

export function sandboxes(page) {
  const hint = () => ["Make one with ", h("code", "sandfleet sandbox create")];
  return [heading("Sandboxes"), filters(page.parameters, STATES), listing("sandboxes", SANDBOX_COLUMNS, page, hint)];
}

export function sandbox({ id, signal }) {
  const path = `sandboxes/${id}`;
  const destroy = { title: "Destroy sandbox", effect: "Its processes and files will be gone. Its snapshots stay.", path, method: "DELETE" };
  const records = h("div.stack");

  function draw(box) {
    if (!records.firstChild) records.append(...[submitted(path, box.state, signal), events(id, signal)].filter(Boolean));
    const pairs = [
      ["Labels", labels("sandboxes", box.labels)],
      ...machineFacts(box),
      ["Network", networkText(box.network)],
      ["Expires", !box.finished_at && moment(box.expires_at)],
      ["Freezes", box.idle_timeout ? `after ${duration(box.idle_timeout)} idle` : "only on request"],
    ];
    return [
      headingOf("sandboxes", h("span.mono", id), box.state, [
        box.hold && verdicts(path, "sandbox", box.hold),
        !box.finished_at && action("submit", destroy),
      ]),
      box.hold ? advice(box.hold) : note("warn", box.waiting),
      note(box.state === "lost" ? "bad" : "neutral", box.reason),
      heldChange(path, box.held_change),
      card("Details", facts(pairs)),
    ];
  }

  return [live(signal, () => call(path, { signal }), draw, (box) => box.finished_at), records];
}
