// The tenant at a glance.

import { call } from "../api.js";
import { h } from "../dom.js";
import { count, duration, plural, words } from "../format.js";
import { live } from "../live.js";
import { card, empty, heading, note, table, tiles } from "../parts/basics.js";
import { chart, roundCount, roundSeconds } from "../parts/chart.js";
import { choice } from "../parts/listing.js";
import { link } from "../router.js";
import { FINAL_STATES, firstJob, jobColumns } from "./jobs.js";

const SPANS = [["15m", "15 min"], ["1h", "1 hour"], ["24h", "24 hours"], ["7d", "7 days"]];

const latency = (title, field) => ({
  title,
  about: () => "of the jobs that ran",
  kind: "lines",
  series: [
    { name: "Median", state: "p50", value: (period) => period[field]?.p50 },
    { name: "95th percentile", state: "p95", value: (period) => period[field]?.p95 },
  ],
  format: (seconds) => duration(Number(seconds.toPrecision(2))),
  round: roundSeconds,
});

const CHARTS = [
  {
    title: "Backlog",
    about: () => "jobs and sandboxes, at the peak",
    kind: "areas",
    series: ["queued", "running"].map((state) => ({ name: words(state), state, value: (period) => period[state] })),
    format: count,
    round: roundCount,
  },
  {
    title: "Throughput",
    about: (step) => `jobs ended in each ${duration(step)}`,
    kind: "bars",
    series: FINAL_STATES.map((state) => ({ name: words(state), state, value: (period) => period.ended[state] })),
    format: count,
    round: roundCount,
  },
  latency("Wait in the queue", "wait"),
  latency("Submit to result", "total"),
];

function figures(status, { overall: { ended }, periods }, span) {
  const total = Object.values(ended).reduce((a, b) => a + b);
  const decided = total - ended.cancelled;
  const to = (number, ...address) => h("a", { href: link(...address) }, count(number));
  const since = periods[0].start;
  return tiles(
    ["Queued", to(status.queued, "waiting"), "or held, or suspended"],
    ["Running", to(status.running, "running"), `${plural(status.workers, "worker")} ready`],
    ["Ended", to(total, "jobs", { ended_since: since }), `in the last ${span}`],
    ["Succeeded", decided ? `${Math.floor((1000 * ended.succeeded) / decided) / 10}%` : "–", "of those not cancelled"],
    ["Errored", to(ended.errored, "jobs", { state: "errored", ended_since: since }), "by the fleet's fault"],
  );
}

export function overview({ parameters, signal }) {
  const [span, name] = SPANS.find(([each]) => each === parameters.get("span")) ?? SPANS[0];
  const charts = CHARTS.map(chart);
  const load = () =>
    Promise.all([call("status", { signal }), call("history", { span, signal }), call("jobs", { limit: 6, signal })]);
  const draw = ([status, history, { jobs }]) => [
    !status.workers && note("warn", "no worker is ready, so jobs will wait"),
    figures(status, history, name.replace(/^1 /, "")),
    h("div.charts", charts.map((each) => each(history))),
    card(
      ["Newest jobs", h("div.actions", h("a", { href: link("jobs") }, "All jobs"))],
      jobs.length ? table(jobColumns, jobs) : empty("No jobs yet", firstJob()),
    ),
    status.accel.includes("tcg") && note("faint", "jobs run under emulation, which is slower than KVM and not a security boundary"),
  ];
  return [heading("Overview", h("div.actions", choice("span", SPANS, span))), live(signal, load, draw)];
}
