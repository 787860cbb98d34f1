// Workers and their warm pools, for operators. Everybody else sees their tenant's share.

import { call } from "../api.js";
import { h } from "../dom.js";
import { count, mebibytes, plain, shape } from "../format.js";
import { live } from "../live.js";
import { badge, card, empty, heading, meter, note, table, tiles, when } from "../parts/basics.js";
import { action } from "../parts/dialog.js";
import { session } from "../session.js";

function usage(used, most, format) {
  if (most === null) return `${format(used)}, with no limit`;
  const text = `${format(used)} of ${format(most)}`;
  return h("div.usage", text, meter([["running", used]], most, text));
}

function drainButton({ name, state, stopping }) {
  const path = `workers/${name}/drain`;
  if (state === "offline") return null;
  if (stopping) return h("span.faint.reason", "It was told to stop on its host, and exits when its jobs have ended. Start it again there.");
  if (state === "draining" || state === "quarantined") {
    return action("admin", { title: "Resume", effect: `${name} will get jobs again.`, path, method: "DELETE", tone: "plain" });
  }
  const effect = `${name} will get no more jobs. Its sandboxes and preemptible jobs move, and the rest finish.`;
  return action("admin", { title: "Drain", effect, path, tone: "plain" });
}

function platform({ vmm, vmm_version, accel, jail, network }) {
  const has = [jail.length ? "jail" : "no jail", network ? "network" : "no network"];
  return [`${vmm} ${vmm_version}, ${accel}`, h("div.faint", { title: jail.join(", ") }, has.join(", "))];
}

const resource = (title, name, format) => [title, ({ used, capacity }) => usage(used[name], capacity[name], format)];
const WORKERS = [
  ["Worker", (worker) => [h("b", worker.name), h("div.faint", "seen ", when(worker.seen_at))]],
  ["State", (worker) => badge(worker.stopping ? "stopping" : worker.state)],
  resource("Slots", "slots", count),
  resource("CPUs", "cpus", count),
  resource("Memory", "memory", mebibytes),
  resource("Disk", "disk", mebibytes),
  ["Platform", platform],
  ["", drainButton, "number"],
];
const POOLS = [
  ["Template", (pool) => pool.template, "mono"],
  ["Size", shape],
  ["Workers", (pool) => pool.workers.join(", "), "fill"],
  ["Warm VMs", (pool) => count(pool.warm), "number"],
];
const FAULTS = [
  ["Worker", (worker) => worker.name],
  ["Fault", (worker) => plain(worker.last_fault), "wrap"],
];
const TENANTS = [
  ["Tenant", (tenant) => h("b", tenant.name)],
  ["CPUs", (tenant) => usage(tenant.used.cpus, tenant.max_cpus, count)],
  ["Memory", (tenant) => usage(tenant.used.memory, tenant.max_memory, mebibytes)],
  ["Weight", (tenant) => count(tenant.weight), "number"],
  ["Running", (tenant) => count(tenant.used.slots), "number"],
  ["Queued", (tenant) => count(tenant.queued), "number"],
];

function pools(all) {
  const held = all.flatMap(({ name, warm }) => Object.entries(warm).map(([kind, number]) => ({ name, kind, number })));
  return [...Map.groupBy(held.filter(({ number }) => number), ({ kind }) => kind)].map(([id, places]) => {
    const [template, cpus, memory, disk] = id.split("/");
    const warm = places.reduce((sum, { number }) => sum + number, 0);
    return { id, template, cpus: +cpus, memory, disk, warm, workers: places.map(({ name }) => name) };
  });
}

function fleet(all) {
  const online = all.filter(({ state }) => state !== "offline");
  const total = (side, name) => online.reduce((sum, worker) => sum + worker[side][name], 0);
  const inUse = (title, name, format) => [title, format(total("used", name)), `in use, of ${format(total("capacity", name))}`];
  const [warm, faulted] = [pools(all), all.filter((worker) => worker.last_fault)];
  const byName = ({ name }) => name;
  return [
    tiles(
      ["Ready", count(all.filter(({ state }) => state === "ready").length), `of ${count(online.length)} online`],
      inUse("Slots", "slots", count),
      inUse("CPUs", "cpus", count),
      inUse("Memory", "memory", mebibytes),
      ["Warm VMs", count(warm.reduce((sum, pool) => sum + pool.warm, 0)), "waiting for a job"],
    ),
    card("Hosts", all.length ? table(WORKERS, all, byName) : empty("No workers yet", "Start one with ", h("code", "sandfleet worker"))),
    faulted.length > 0 && card("Last faults", table(FAULTS, faulted, byName)),
    card("Warm pools", warm.length ? table(POOLS, warm) : empty("No VM is warm", "Pools fill with what jobs ask for.")),
  ];
}

export function workers({ signal }) {
  const { operator } = session.caller;
  const load = () => Promise.all([call(operator ? "workers" : "status", { signal }), call("tenants", { signal })]);
  const draw = ([found, { tenants }]) => [
    operator ? fleet(found.workers) : note("neutral", `workers that are ready: ${found.workers}. Only an operator sees more of them`),
    card(operator ? "Tenants" : "Your share", table(TENANTS, tenants, ({ name }) => name)),
  ];
  return [heading("Workers"), live(signal, load, draw)];
}
