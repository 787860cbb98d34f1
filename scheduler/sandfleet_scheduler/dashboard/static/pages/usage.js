// What the tenant has used, by day and by template, label or tenant. Days and months are those of UTC.

import { call } from "../api.js";
import { h } from "../dom.js";
import { amount, bytes, command, count, duration, plain } from "../format.js";
import { live } from "../live.js";
import { capped, card, empty, heading, meter, note, tiles } from "../parts/basics.js";
import { chart, roundAmount, roundBytes, roundSeconds } from "../parts/chart.js";
import { choice, choices } from "../parts/listing.js";
import { linkHere } from "../router.js";
import { session } from "../session.js";

const DAY = 86_400_000;
const SPANS = [["7d", "7 days"], ["30d", "30 days"], ["month", "This month"], ["last-month", "Last month"]];

const cpu = (seconds) => (seconds ? duration(seconds) : "0 s");
const gibHours = (hours) => `${amount(hours)} GiB·h`;
const gibDays = (days) => `${amount(days)} GiB·d`;
const memoryOf = (used) => used.memory_gib_seconds / 3600;
const dayOf = (time) => new Date(time).toISOString().slice(0, 10);

function daysOf(span) {
  const now = new Date();
  const month = (offset) => dayOf(Date.UTC(now.getUTCFullYear(), now.getUTCMonth() + offset));
  if (span === "last-month") return { since: month(-1), until: month(0) };
  return { since: span === "month" ? month(0) : dayOf(now - (parseInt(span, 10) - 1) * DAY) };
}

const daily = (title, format, round, ...series) => ({
  title,
  about: () => "in each day",
  kind: "bars",
  series: series.map(([name, state, value]) => ({ name, state, value: (used) => value(used) || 0 })),
  format,
  round,
});
const CHARTS = [
  daily("CPU time", cpu, roundSeconds, ["Used", "running", (used) => used.cpu_seconds]),
  daily("Memory by time", amount, roundAmount, ["GiB·h", "suspended", memoryOf]),
  daily("Storage by time", amount, roundAmount, ["GiB·d", "succeeded", (used) => used.stored_gib_days]),
  daily("Traffic", bytes, roundBytes, ["Sent", "p95", (used) => used.sent_bytes], ["Received", "p50", (used) => used.received_bytes]),
];

/** In the shape of a history, with the days on which nothing was used. */
function asHistory({ since, until, rows, total }) {
  const byDay = new Map(rows.map((row) => [row.key, row]));
  const length = Math.max(Math.ceil((Date.parse(until) - Date.parse(since)) / DAY), 1);
  const days = Array.from({ length }, (_, place) => dayOf(Date.parse(since) + place * DAY));
  return { step: DAY / 1000, overall: total, periods: days.map((day) => ({ start: day, ...byDay.get(day) })) };
}

function breakdown({ by, rows, total, next }, advice) {
  const label = by.match(/^label:(.*)$/s)?.[1];
  const title = label ? plain(label) : { day: "Day", template: "Template", tenant: "Tenant" }[by];
  const name = ({ key }) => (key === null ? h("span.faint", label ? "Without this label" : "No template") : plain(key) || h("span.faint", "Empty"));
  const share = ({ cpu_seconds }) => meter([["running", cpu_seconds]], total.cpu_seconds, `${amount((100 * cpu_seconds) / (total.cpu_seconds || 1))}% of the CPU time`);
  const columns = [
    [title, name, "wrap"],
    ["Share of CPU time", share, "bar"],
    ["CPU time", (row) => cpu(row.cpu_seconds), "number"],
    ["Memory", (row) => gibHours(memoryOf(row)), "number"],
    ["Storage", (row) => gibDays(row.stored_gib_days), "number"],
    ["Sent", (row) => bytes(row.sent_bytes), "number"],
    ["Received", (row) => bytes(row.received_bytes), "number"],
    ["Runs", (row) => count(row.runs), "number"],
  ];
  const sorted = by === "day" ? rows.toReversed() : rows.toSorted((a, b) => b.cpu_seconds - a.cpu_seconds);
  return card(
    "Breakdown",
    next && note("warn", `it has more than ${count(rows.length)} rows, so larger ones may be missing`),
    rows.length ? capped(columns, sorted, advice, ({ key }) => JSON.stringify(key)) : empty("Nothing was used in this time"),
  );
}

function grouping(by, everyone) {
  const input = h("input", { id: "by-label", placeholder: "By a label's name", "aria-label": "By a label's name", maxlength: 256, required: true, autocomplete: "off" });
  function onsubmit(event) {
    event.preventDefault();
    location.hash = linkHere({ by: input.value.trim() && `label:${input.value.trim()}` });
  }
  const options = [["template", "By template"], ["day", "By day"], everyone && ["tenant", "By tenant"], by.startsWith("label:") && [by, `By ${plain(by.slice(6))}`]];
  return h("div.filters", choice("by", options.filter(Boolean), by), h("form", { onsubmit }, input));
}

export function usage({ parameters, signal }) {
  const [span] = SPANS.find(([each]) => each === parameters.get("span")) ?? SPANS[1];
  const { operator, tenant: own } = session.caller;
  const everyone = operator && parameters.get("tenant") === "all";
  const by = parameters.get("by") ?? (everyone ? "tenant" : "template");
  const asked = { ...daysOf(span), tenant: everyone ? "*" : own, signal };
  const flags = { since: asked.since, until: asked.until, by, tenant: everyone && "*" };
  const given = Object.entries(flags).filter(([, value]) => value);
  const advice = command(["sandfleet", "usage", ...given.flatMap(([name, value]) => [`--${name}`, value]), "--csv"]);
  const charts = CHARTS.map(chart);

  const overall = (days) => [
    tiles(
      ["CPU time", cpu(days.total.cpu_seconds), "of the hosts' CPUs"],
      ["Memory", gibHours(memoryOf(days.total)), "while VMs ran"],
      ["Storage", gibDays(days.total.stored_gib_days), "in the object store"],
      ["Traffic", bytes(days.total.sent_bytes + days.total.received_bytes), "sent and received"],
      ["Runs", count(days.total.runs), "attempts, starts and resumes"],
    ),
    h("div.charts", charts.map((each) => each(asHistory(days)))),
  ];
  // It is read from the object store, so only when the page is opened or shown again.
  const once = (group, draw) => live(signal, () => call("usage", { ...asked, by: group }), draw, () => true);
  const tenants = operator && choices("Tenants", [[own, { tenant: null, by: null }, !everyone], ["All tenants", { tenant: "all", by: null }, everyone]]);
  return [
    heading("Usage", h("div.actions", tenants, choice("span", SPANS, span))),
    once("day", overall),
    grouping(by, everyone),
    once(by, (report) => breakdown(report, advice)),
    h("p.note.faint", "Days are those of UTC. For a spreadsheet, run ", h("code", advice)),
  ];
}
