// Keep a part of the page up to date.

import { h, patch } from "./dom.js";
import { sentence } from "./format.js";
import { empty } from "./parts/basics.js";

const PAUSE = 2000;
const LONGEST_PAUSE = 120_000;
const wakeUps = new EventTarget();
let refreshes = 0;

/** Have everything on the page look again now. */
export function refresh() {
  refreshes += 1;
  wakeUps.dispatchEvent(new Event("wake"));
}

document.addEventListener("visibilitychange", refresh);

/** Ends early on `refresh` or the signal. A hidden tab waits until it is shown. */
export async function pause(milliseconds, signal) {
  do {
    if (signal.aborted) return;
    const over = new AbortController();
    const timer = milliseconds < Infinity && setTimeout(() => over.abort(), milliseconds);
    wakeUps.addEventListener("wake", () => over.abort(), { signal: over.signal });
    signal.addEventListener("abort", () => over.abort(), { signal: over.signal });
    await new Promise((resolve) => (over.signal.onabort = resolve));
    clearTimeout(timer);
  } while (document.hidden);
}

function failure(error) {
  const title = { 403: "Not allowed", 404: "Not found" }[error.status] ?? "This could not be loaded";
  return h("div.card", { role: "alert" }, empty(title, sentence(error.message)));
}

/**
 * An element that shows `draw(await load())` until the signal, or `final(data)`.
 * Through an outage it keeps what it has, and says so.
 */
export function live(signal, load, draw, final = () => false) {
  const region = h("div.stack", h("div.loading", { "data-key": "loading", "aria-label": "Loading" }));
  const warning = (error) =>
    h("p.note.bad.outage", { role: "alert" }, sentence(error.message), " What you see may be old. Trying again…");

  (async () => {
    for (let data; !signal.aborted; ) {
      const [began, seen] = [performance.now(), refreshes];
      let wait;
      try {
        data = await load();
        if (signal.aborted) return;
        patch(region, draw(data));
        // What is slow to answer is asked for less often.
        wait = final(data) ? Infinity : Math.min(Math.max(PAUSE, 10 * (performance.now() - began)), LONGEST_PAUSE);
      } catch (error) {
        if (signal.aborted) return;
        const passing = error.passing ?? true;
        patch(region, data && passing ? [draw(data), warning(error)] : failure(error));
        wait = passing ? PAUSE : Infinity;
      }
      if (seen === refreshes) await pause(wait, signal);
    }
  })();
  return region;
}
