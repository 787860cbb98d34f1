// Where the reader was on each page of the tab's history. The browser cannot restore that, since lists load later.

const MOST_PLACES = 200;
const places = new Map();
let current;

history.scrollRestoration = "manual";

/** Call this while the page that is being left is still shown. */
export function rememberPlace() {
  if (!current) return;
  const row = document.activeElement?.closest("tr[data-key]");
  places.delete(current);
  places.set(current, { top: scrollY, key: row?.dataset.key, offset: row?.getBoundingClientRect().top });
  if (places.size > MOST_PLACES) places.delete(places.keys().next().value);
}

/**
 * Go to the place of this entry of the history as the page loads, unless the reader moves first.
 * A new entry starts at the top, or with `stay` as far down as the last one.
 */
export function restorePlace(main, signal, stay) {
  const last = places.get(current);
  if (!history.state?.entry) history.replaceState({ entry: `${Date.now()} ${Math.random()}` }, "");
  current = history.state.entry;
  const place = places.get(current) ?? (stay && last);
  if (!place) return scrollTo(0, 0);

  const changes = new MutationObserver(() => {
    // New rows may have pushed it down.
    const row = place.key ? main.querySelector(`tr[data-key="${CSS.escape(place.key)}"]`) : null;
    row?.querySelector("a.row-link")?.focus({ preventScroll: true });
    scrollTo(0, row ? scrollY + row.getBoundingClientRect().top - place.offset : place.top);
    if (!main.querySelector(".loading")) changes.disconnect();
  });
  changes.observe(main, { childList: true, subtree: true });
  for (const name of ["wheel", "touchmove", "keydown", "pointerdown"]) {
    addEventListener(name, () => changes.disconnect(), { signal, once: true, passive: true });
  }
  signal.addEventListener("abort", () => changes.disconnect());
}
