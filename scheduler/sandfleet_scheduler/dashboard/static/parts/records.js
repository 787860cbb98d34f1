// The audit events of a job, sandbox or volume. They load only while their card is open.

import { lines } from "../api.js";
import { h } from "../dom.js";
import { moment, plain, secondsBetween } from "../format.js";
import { live } from "../live.js";
import { empty, foldedCard, table } from "./basics.js";

const MOST_EVENTS = 500;
const ENVELOPE = ["format", "tenant", "seq", "time", "event", "subject", "prev", "hash"];

function particulars(event) {
  const said = Object.entries(event).filter(([name, value]) => !ENVELOPE.includes(name) && value !== null);
  return plain(said.map(([name, value]) => `${name}=${JSON.stringify(value)}`).join("  "));
}

// A worker's last events arrive after the end.
const longOver = ({ event, time }) => /^(job|sandbox)\.ended$/.test(event) && secondsBetween(time) > 30;

export function events(id, pageSignal) {
  const columns = [
    ["Time", ({ time }) => moment(time)],
    ["Event", ({ event }) => event, "mono"],
    ["Details", particulars, "mono wrap faint"],
  ];
  const draw = (all) => [
    all.length ? table(columns, all, ({ seq }) => seq) : empty("No events"),
    all.length === MOST_EVENTS && h("p.note", "These are the newest. ", h("code", `sandfleet audit ${id}`), " lists them all."),
  ];
  return foldedCard("Events", pageSignal, (signal) => {
    async function load() {
      const newest = [];
      for await (const event of lines("audit", { subject: id, signal })) {
        if (newest.push(event) > MOST_EVENTS) newest.shift();
      }
      return newest;
    }
    return live(signal, load, draw, (all) => all.some(longOver));
  });
}
