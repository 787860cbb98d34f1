// Notice a server that keeps its connections open and answers nothing.

import { call } from "./api.js";
import { h, patch } from "./dom.js";
import { pause, refresh } from "./live.js";

const EVERY = 2000;
const SILENT_AFTER = 4000;

/** It dispatches `change` when `silent` does. */
export const pulse = Object.assign(new EventTarget(), { silent: false });

/** Wait for `answer`, and call `late` if that takes long. The request goes on, as the server may only be slow. */
export async function unlessLate(answer, late) {
  const timer = setTimeout(late, SILENT_AFTER);
  try {
    return await answer;
  } finally {
    clearTimeout(timer);
  }
}

/** An element that warns for as long as the server is silent. */
export function silenceWarning(signal) {
  const place = h("div.silence");
  function set(silent) {
    if (silent === pulse.silent) return;
    pulse.silent = silent;
    patch(place, silent && h("p.note.bad.outage", { role: "alert" }, "The server does not answer. What you see may be old."));
    pulse.dispatchEvent(new Event("change"));
    if (!silent) refresh();
  }
  (async () => {
    while (!signal.aborted) {
      await pause(EVERY, signal);
      // This route reads the ledger, so a Redis that hangs shows too. A refusal is an answer, which each page explains.
      const failure = await unlessLate(call("status", { signal }), () => set(true)).then(() => null, (error) => error);
      if (!failure?.timedOut) set(false);
    }
  })();
  return place;
}
