// One job.

import { call } from "../api.js";
import { h, patch } from "../dom.js";
import { bytes, command, count, duration, moment, plain, shape } from "../format.js";
import { live } from "../live.js";
import { card, facts, headingOf, idLink, labels, note, stateOf, templateLink } from "../parts/basics.js";
import { action } from "../parts/dialog.js";
import { log } from "../parts/log.js";
import { events } from "../parts/records.js";
import { artifacts, attempts, network } from "../parts/results.js";
import { grader } from "../parts/scores.js";
import { timeline } from "../parts/timeline.js";
import { advice, verdicts } from "../review/holds.js";
import { submitted } from "../review/spec.js";

const MOST_PARENTS = 20;
const STARTS = { pool: "from the warm pool", restore: "restored", boot: "booted" };

/** What is told of a job and of a sandbox alike. */
export const machineFacts = (work) => [
  ["Template", work.template.includes("@") ? templateLink(work.template) : work.template],
  ["Size", shape(work)],
  ["Priority", work.priority],
  ["Worker", work.worker],
  ["VM", [work.vmm, work.accel, STARTS[work.start]].filter(Boolean).join(", ")],
  ["Snapshot", work.snapshot && h("span.mono", work.snapshot)],
  ["Submitted", moment(work.created_at)],
  ["Ended", work.finished_at && moment(work.finished_at)],
];

function parents({ needs }) {
  const more = needs.length > MOST_PARENTS && h("li.faint", `and ${count(needs.length - MOST_PARENTS)} more`);
  return needs.length > 0 && h("ul", needs.slice(0, MOST_PARENTS).map((id) => h("li", idLink(id))), more);
}

function details(job) {
  const { cpu_seconds, peak_memory_bytes, disk_written_bytes } = job.usage;
  const pairs = [
    ["Exit code", job.exit_code],
    ["Name", job.name && plain(job.name)],
    ["Batch", idLink(job.batch)],
    ["Rerun", job.rerun || null],
    ["Needs", parents(job)],
    ["Group", job.group && plain(job.group)],
    ["Labels", labels("jobs", job.labels)],
    ["Built", job.built && templateLink(job.built)],
    ...machineFacts(job),
    ["Suspensions", job.suspensions || null],
    ["CPU time", cpu_seconds > 0 && duration(cpu_seconds)],
    ["Peak memory", peak_memory_bytes > 0 && bytes(peak_memory_bytes)],
    ["Disk written", disk_written_bytes > 0 && bytes(disk_written_bytes)],
    ["Webhook", job.webhook && plain(job.webhook)],
  ];
  return card("Details", facts(pairs));
}

function head(job) {
  const path = `jobs/${job.id}`;
  const cancel = { title: "Cancel job", effect: "It will stop, and not run again. Its log is kept.", path: `${path}/cancel` };
  const held = job.hold?.what === "run" && job.hold;
  return [
    headingOf("jobs", h("span.mono", job.id), stateOf(job), [
      held && verdicts(path, "job", held),
      !job.finished_at && action("submit", cancel),
    ]),
    held ? advice(held) : note("warn", job.waiting ?? (job.truncated && "its output went past the limit, and the rest was dropped")),
    job.finished_at && note(job.state === "cancelled" ? "neutral" : "bad", job.reason),
    h("pre.card.code", { tabindex: 0, "aria-label": "Command" }, command(job.command)),
  ];
}

export function job({ id, parameters, signal }) {
  const [lasting, results, side] = [h("div.stack"), h("div.stack"), h("div.stack")];
  const body = h("div.columns", { hidden: true }, lasting, side);

  function draw(status) {
    if (body.hidden) {
      const parts = [log(id, parameters.get("attempt"), signal), results, events(id, signal)];
      const spec = submitted(`jobs/${id}`, status.state, signal);
      if (spec) parts.splice(status.state === "held" ? 0 : parts.length, 0, spec);
      lasting.append(...parts);
      body.hidden = false;
    }
    patch(results, grader(status), artifacts(status), network(status), attempts(status));
    patch(side, timeline(status), details(status));
    return head(status);
  }

  const settled = (status) => status.finished_at && !status.hold && !/^(pending|retrying)/.test(status.webhook);
  return [live(signal, () => call(`jobs/${id}`, { signal }), draw, settled), body];
}
