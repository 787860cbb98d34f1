// A chart over time. The pointer or the arrow keys pick a period, whose values the legend then shows.

import { h, patch, svg } from "../dom.js";

const WIDTH = 1000;
const HEIGHT = 100;
// By the seconds in a period, the minutes between two labels.
const TICKS = { 10: 3, 60: 10, 900: 240, 7200: 1440 };

/** The top of an axis, such that it and its half are round. */
export function roundCount(most) {
  const power = 10 ** Math.floor(Math.log10(Math.max(most / 2, 1)));
  return 2 * power * [1, 2, 3, 4, 5, 6, 8, 10].find((factor) => 2 * power * factor >= most);
}

const roundIn = (unit, most) => (most ? unit * roundCount(most / unit) : 1);
export const roundSeconds = (most) => roundIn([3600, 60].find((each) => most > each) ?? 0.001, most);
export const roundAmount = (most) => roundIn(Math.max(10 ** Math.floor(Math.log10(most) - 1), 0.001), most);
export const roundBytes = (most) => 2 ** Math.ceil(Math.log2(Math.max(most, 2)));

function bars(series, periods, y) {
  const width = WIDTH / periods.length;
  const floors = periods.map(() => 0);
  return series.map(({ state, value }) => {
    const boxes = periods.map((period, place) => {
      const [from, to] = [y(floors[place]), y((floors[place] += value(period)))];
      return from === to ? "" : `M${(place + 0.12) * width} ${from}V${to}h${0.76 * width}V${from}z`;
    });
    return svg("path", { class: "bars", "data-state": state, d: boxes.join("") });
  });
}

function lines(series, periods, y, filled) {
  const x = (place) => ((place + 0.5) * WIDTH) / periods.length;
  return series.toReversed().map(({ state, value }) => {
    const points = periods.map((period, place) => (value(period) == null ? null : `${x(place)} ${y(value(period))}`));
    const d = points.map((point, place) => (point ? `${points[place - 1] ? "L" : "M"}${point}` : "")).join("");
    const lone = points.filter((point, place) => point && !points[place - 1] && !points[place + 1]);
    return svg(
      "g",
      { "data-state": state },
      filled && svg("path", { class: "area", d: `${d}V${HEIGHT}H${x(0)}z` }),
      svg("path", { class: "line", d }),
      svg("path", { class: "dots", d: lone.map((point) => `M${point}h0`).join("") }),
    );
  });
}

const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const DAY = { month: "short", day: "numeric" };

const WHOLE_DAY = 86400; // such periods are the days of UTC

function beginning({ start }, step) {
  const shape = step === WHOLE_DAY ? { ...DAY, timeZone: "UTC" } : { ...CLOCK, ...(step < 60 ? { second: "2-digit" } : DAY) };
  return new Date(start).toLocaleString([], shape);
}

/** Round local times, each with its place among the periods. */
function ticks(periods, step) {
  if (step === WHOLE_DAY) {
    const apart = Math.ceil(periods.length / 4);
    return periods.map((period, place) => [place, beginning(period, step)]).filter(([place]) => place % apart === 0);
  }
  const start = new Date(periods[0].start);
  const every = (TICKS[step] ?? step) * 60;
  const local = start / 1000 - start.getTimezoneOffset() * 60;
  const found = [];
  for (let seconds = every - (local % every); seconds < (periods.length - 2) * step; seconds += every) {
    found.push([seconds / step - 0.5, new Date(+start + seconds * 1000).toLocaleString([], every < 86400 ? CLOCK : DAY)]);
  }
  return found;
}

/**
 * Returns a function that draws a history. `kind` is `bars`, `areas` or `lines`.
 * A series has a `name`, the `state` whose colour it takes, and its `value` in a period.
 */
export function chart({ title, about, kind, series, format, round }) {
  let history;
  let picked = null;

  function pick(figure, place) {
    picked = place === null ? null : Math.min(Math.max(place, 0), history.periods.length - 1);
    patch(figure, content());
  }

  const handlers = {
    onpointermove({ currentTarget, clientX }) {
      const { left, width } = currentTarget.querySelector("svg").getBoundingClientRect();
      pick(currentTarget, Math.floor(((clientX - left) / width) * history.periods.length));
    },
    onkeydown({ currentTarget, key }) {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
      if (step) pick(currentTarget, (picked ?? history.periods.length) + step);
    },
    onpointerleave: ({ currentTarget }) => pick(currentTarget, null),
    onblur: ({ currentTarget }) => pick(currentTarget, null),
  };

  function content() {
    const { periods, overall, step } = history;
    const values = periods.map((period) => series.map(({ value }) => value(period) ?? 0));
    const most = Math.max(...values.map((all) => (kind === "bars" ? all.reduce((a, b) => a + b) : Math.max(...all))));
    const top = round(most);
    const y = (value) => HEIGHT * (1 - value / top);
    const across = (place) => ({ left: `${(100 * (place + 0.5)) / periods.length}%` });
    const entry = ({ name, state, value }) => {
      const shown = value(periods[picked] ?? overall);
      return h("li", { "data-state": state }, name, " ", h("b", shown == null ? "–" : format(shown)));
    };
    return [
      h("header", h("h2", title), h("span.faint", picked === null ? about(step) : beginning(periods[picked], step))),
      h("ul.legend", { "aria-live": picked === null ? "off" : "polite" }, series.map(entry)),
      h(
        "div.plot",
        { "aria-hidden": "true" },
        [top, top / 2, 0].map((level) => h("span.level", { style: { top: `${y(level)}%` } }, h("i", level ? format(level) : "0"))),
        ticks(periods, step).map(([place, text]) => h("span.tick", { style: across(place) }, text)),
        svg(
          "svg",
          { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" },
          most > 0 && (kind === "bars" ? bars(series, periods, y) : lines(series, periods, y, kind === "areas")),
        ),
        !most && h("p.faint", "Nothing in this time"),
        picked !== null && h("div.cursor", { style: across(picked) }),
      ),
    ];
  }

  return (latest) => {
    history = latest;
    return h("figure.card.chart", { "data-key": title, "aria-label": title, tabindex: 0, ...handlers }, content());
  };
}
