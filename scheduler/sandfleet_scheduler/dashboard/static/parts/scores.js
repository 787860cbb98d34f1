// The scores of a batch, and the grader of a job.

import { call } from "../api.js";
import { h } from "../dom.js";
import { count, plain, plural } from "../format.js";
import { live } from "../live.js";
import { linkHere } from "../router.js";
import { badge, capped, card, facts, idLink, meter, note } from "./basics.js";

const LATEST_JOBS = 20;

const number = (value) => String(Number(value.toPrecision(4)));
const percent = (rate) => `${(100 * rate).toFixed(1)}%`;

export function scoreText(score) {
  if (score === null || typeof score === "number") return score === null ? "null" : number(score);
  return Object.entries(score).map(([name, value]) => `${plain(name)} ${number(value)}`).join(", ");
}

export function grader({ grade, score, finished_at }) {
  if (!grade) return null;
  const output = [grade.stdout, grade.stderr].filter(Boolean).join("\n");
  return card(
    ["Grader", badge(grade.state)],
    score === null && finished_at && note("warn", grade.reason),
    facts([["Score", finished_at && scoreText(score)], ["Exit code", grade.exit_code], ["Whole log", idLink(grade.id)]]),
    output && h("pre.code", { tabindex: 0, "aria-label": "The end of the grader's output" }, output.split("\n").map(plain).join("\n")),
  );
}

function rows(scores, tries) {
  const named = (group, all) => Object.entries(all).map(([name, stats]) => ({ tries, group, name, ...stats }));
  const groups = Object.entries(scores?.by ?? {}).flatMap(([label, values]) =>
    Object.entries(values).flatMap(([value, all]) => named(`${label}=${value}`, all)),
  );
  return [...named("All", scores?.overall ?? {}), ...groups];
}

const COLUMNS = [
  ["Jobs", ({ group }) => plain(group), "wrap"],
  ["Try", ({ tries }) => tries],
  ["Name", ({ name }) => plain(name), "wrap"],
  ["", ({ mean }) => mean !== null && mean >= 0 && mean <= 1 && meter([["running", mean]], 1, `${number(mean)} of 1`), "bar"],
  ["Mean", ({ mean }) => mean !== null && number(mean), "number"],
  ["Standard error", ({ stderr }) => stderr !== null && number(stderr), "number"],
  ["pass@k", ({ pass_at }) => Object.entries(pass_at).map(([k, rate]) => `${k}: ${percent(rate)}`).join(" · "), "number"],
  ["Scored", ({ scored }) => count(scored), "number"],
  ["Null", ({ nulls }) => count(nulls), "number"],
];

function draw({ scores, labels, chosen }) {
  const all = [...rows(scores.first, "first"), ...rows(scores.latest, "latest")];
  if (!all.length) return null;
  const choice = (label) => h("a.chip", { href: linkHere({ by: label === chosen ? null : label }) }, `${label === chosen ? "✓ " : ""}by ${plain(label)}`);
  return card(
    ["Scores", scores.reruns > 0 && h("span.faint", plural(scores.reruns, "rerun")), h("span.chips", labels.map(choice))],
    scores.partial && note("warn", `these cover only the ${count(scores.jobs)} ended jobs that are not archived or removed`),
    capped(COLUMNS, all, "sandfleet batch --summary", ({ tries, group, name }) => JSON.stringify([tries, group, name])),
  );
}

export function scores({ id, parameters, signal }) {
  const chosen = parameters.get("by");
  async function load() {
    const { jobs } = await call("jobs", { batch: id, limit: LATEST_JOBS, signal });
    const labels = [...new Set(jobs.flatMap((job) => Object.keys(job.labels)))].slice(0, 8);
    // Reading all of a batch is costly, so one without graders is left alone.
    const scores = jobs.some((job) => job.grade) || chosen ? await call(`batches/${id}/scores`, { group_by: chosen, signal }) : {};
    return { scores, labels, chosen };
  }
  const region = live(signal, load, draw);
  region.classList.add("optional");
  return region;
}
