// What a job leaves behind: artifacts, network decisions and attempts.

import { h } from "../dom.js";
import { bytes, count, plain } from "../format.js";
import { advice, mayDecide, verdicts } from "../review/holds.js";
import { linkHere } from "../router.js";
import { badge, capped, card, note, table } from "./basics.js";
import { downloadButton, fileName } from "./download.js";

export function artifacts(job) {
  const all = [...job.artifacts.filter(({ kind }) => kind !== "folder"), ...job.skipped_artifacts];
  const held = job.hold?.what === "artifacts" && job.hold;
  if (!all.length && !held) return null; // later jobs wait for the verdict even on none
  const open = held ? mayDecide(held) : !job.export || job.export === "approved";
  const download = ({ path, sha256 }) => {
    const name = fileName(path);
    return downloadButton("Download", name, `jobs/${job.id}/artifacts/${encodeURIComponent(name)}`, { sha256 });
  };
  const aside = ({ target, reason }) => (reason ? `skipped: ${reason}` : target && `→ ${target}`);
  const columns = [
    ["Path", (each) => [plain(each.path), aside(each) && h("span.faint", " ", plain(aside(each)))], "mono wrap"],
    ["Size", ({ kind, size }) => kind === "file" && bytes(size), "number"],
    ["", (each) => open && each.kind === "file" && download(each), "number"],
  ];
  return card(
    ["Artifacts", job.export && badge(job.export), h("div.actions", held && verdicts(`jobs/${job.id}`, "artifacts", held))],
    held && advice(held),
    !all.length && note("neutral", "it left none"),
    capped(columns, all, `sandfleet artifacts ${job.id}`),
  );
}

export function network({ id, network: report }) {
  if (!report) return null;
  const decisions = [
    ["Decision", ({ allowed }) => badge(allowed ? "allowed" : "denied")],
    ["Destination", ({ host, port }) => plain(port ? `${host}:${port}` : host), "mono wrap"],
    ["Reason", ({ reason }) => plain(reason ?? ""), "wrap"],
    ["Times", (each) => count(each.count), "number"],
  ];
  const packages = [
    ["Decision", ({ denied }) => badge(denied ? "denied" : "allowed")],
    ["Package", ({ registry, name, version }) => plain(`${registry}: ${name} ${version ?? ""}`), "mono wrap"],
    ["Reason", ({ denied }) => plain(denied ?? ""), "wrap"],
    ["Size", ({ size }) => size !== null && bytes(size), "number"],
  ];
  return card(
    ["Network", h("span.faint", `${bytes(report.sent)} sent · ${bytes(report.received)} received`)],
    report.truncated && note("warn", "there were more decisions than a result holds"),
    capped(decisions, report.decisions.toSorted((a, b) => a.allowed - b.allowed), `sandfleet show ${id} --json`),
    capped(packages, report.packages, `sandfleet show ${id} --json`),
  );
}

export function attempts({ attempts: total, history }) {
  const columns = [
    ["Log", ({ attempt }) => h("a", { href: linkHere({ attempt }) }, `Attempt ${attempt}`)],
    ["Outcome", ({ outcome }) => badge(outcome)],
    ["Worker", ({ worker }) => worker],
    ["Reason", ({ reason, exit_code }) => plain(reason ?? (exit_code === null ? "" : `exit code ${exit_code}`)), "wrap"],
  ];
  return total > 1 && card("Attempts", table(columns, history, (each) => each.attempt));
}
