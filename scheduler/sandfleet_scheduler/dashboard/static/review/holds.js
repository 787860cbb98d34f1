// What waits for a verdict: advice for whoever looks, and the buttons of those who can give one.

import { h } from "../dom.js";
import { plain } from "../format.js";
import { card, facts, note } from "../parts/basics.js";
import { action } from "../parts/dialog.js";
import { session } from "../session.js";

const EFFECTS = {
  run: ["It will be queued to run.", "It will end without having run."],
  artifacts: ["Every member of the tenant can then download them.", "Nobody can then download them."],
  change: ["Its owner can then repeat the call that asked for it.", "The sandbox will go on as it is."],
};

/** `held` is a `hold`, or a sandbox's `held_change`. */
export const mayDecide = (held) => session.may("approve") && held.actor !== session.caller.name;

export function advice(held, what = held.what) {
  const look = { run: "Read what was submitted", artifacts: "Look at them", change: "Check what it asks for" }[what];
  const own = held.actor === session.caller.name;
  const next = mayDecide(held)
    ? `${look}, then approve or reject`
    : own
      ? "This token asked for it, so another approver must decide"
      : "It waits for someone with the role approve";
  return note("warn", `${held.reason.replace(/\.$/, "")}. ${next}`);
}

export function verdicts(path, noun, held, what = held.what) {
  const [approved, rejected] = EFFECTS[what];
  const decision = what === "change" ? { change: held.number } : { what };
  return (
    mayDecide(held) && [
      action("approve", { title: `Approve ${noun}`, effect: approved, path: `${path}/approve`, decision, tone: "primary" }),
      action("approve", { title: `Reject ${noun}`, effect: rejected, path: `${path}/reject`, decision }),
    ]
  );
}

export function networkText(network) {
  const given = Object.entries(network).filter(([, value]) => (Array.isArray(value) ? value.length : value));
  return given.length ? h("ul.mono", given.map(([name, value]) => h("li", plain(`${name}: ${JSON.stringify(value)}`)))) : "none";
}

export function heldChange(path, change) {
  if (!change || change.verdict) return null;
  return card(
    ["Held change", h("span.faint", `number ${change.number}`), h("div.actions", verdicts(path, "change", change, "change"))],
    advice(change, "change"),
    facts([
      ["Asked for", change.what === "reset" ? `a reset to ${change.snapshot ?? "its start"}` : "another network"],
      ["Network", networkText(change.network)],
      ["By", change.actor],
    ]),
  );
}
