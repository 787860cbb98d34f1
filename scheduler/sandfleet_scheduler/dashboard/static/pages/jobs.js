// The list of jobs.

import { h } from "../dom.js";
import { command, duration, plain, secondsBetween } from "../format.js";
import { badge, heading, labels, rowLink, stateOf, when } from "../parts/basics.js";
import { filters, listing } from "../parts/listing.js";
import { scoreText } from "../parts/scores.js";

export const FINAL_STATES = ["succeeded", "failed", "timed_out", "cancelled", "errored"];
export const OPEN_STATES = ["held", "queued", "running", "suspended"];

function aside(job) {
  const held = job.hold?.what === "artifacts" && "artifacts held";
  return [job.exit_code > 0 && `exit ${job.exit_code}`, held, job.rerun > 0 && `rerun ${job.rerun}`].filter(Boolean).join(" · ");
}

const SCORE = ["Score", (job) => job.grade && job.finished_at && h("div.clip", scoreText(job.score)), "number"];

export const jobColumns = (jobs) => [
  ["Job", (job) => h("div.clip", rowLink(job.id, job.name && plain(job.name)))],
  ["State", (job) => [badge(stateOf(job)), aside(job) && h("span.faint", " ", aside(job))]],
  ...(jobs.some((job) => job.grade) ? [SCORE] : []),
  ["Command", (job) => command(job.command).slice(0, 300), "mono fill"],
  ["Labels", (job) => labels("jobs", job.labels, 2)],
  ["Template", (job) => h("span", { title: job.template }, job.template.split("@")[0])],
  ["Duration", (job) => job.started_at && duration(secondsBetween(job.started_at, job.finished_at)), "number"],
  ["Submitted", (job) => when(job.created_at), "number"],
];

export const firstJob = () => ["Start one with ", h("code", "sandfleet run -- echo hello")];

export function jobList(page, hint, fixed) {
  return [filters(page.parameters, [...OPEN_STATES, ...FINAL_STATES], true), listing("jobs", jobColumns, page, hint, fixed)];
}

export const jobs = (page) => [heading("Jobs"), ...jobList(page, firstJob)];
