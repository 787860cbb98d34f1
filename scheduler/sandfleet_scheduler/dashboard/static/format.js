// Numbers, times and a job's text, for people.

const three = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const lineCount = (text) => plural(text.replace(/\n$/, "").split("\n").length, "line");
export const words = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
export const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;
export const moment = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
export const secondsBetween = (start, end) => Math.max((end ? Date.parse(end) : Date.now()) - Date.parse(start), 0) / 1000;

export function amount(number) {
  if (number > 0 && number < 0.001) return "< 0.001";
  return number < 1000 ? three.format(number) : count(Math.round(number));
}

export function duration(seconds) {
  if (seconds < 0.9995) return `${three.format(seconds * 1000)} ms`;
  if (seconds < 59.95) return `${three.format(seconds)} s`;
  const minutes = Math.floor(Math.round(seconds) / 60);
  const pair = (whole, unit, part, partUnit) => `${whole} ${unit}${part ? ` ${part} ${partUnit}` : ""}`;
  if (minutes < 60) return pair(minutes, "min", Math.round(seconds) % 60, "s");
  return minutes < 6000 ? pair(Math.floor(minutes / 60), "h", minutes % 60, "min") : `${count(Math.round(minutes / 60))} h`;
}

export function relative(time) {
  const seconds = (Date.now() - Date.parse(time)) / 1000;
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
  if (Math.abs(seconds) < 5) return "just now";
  const [length, unit] = units.find(([length]) => Math.abs(seconds) >= length);
  const span = `${Math.floor(Math.abs(seconds) / length)} ${unit}`;
  return seconds > 0 ? `${span} ago` : `in ${span}`;
}

export function bytes(size) {
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), 4);
  return `${amount(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const mebibytes = (size) => bytes(size * 2 ** 20);
export const shape = ({ cpus, memory, disk }) => `${plural(cpus, "CPU")} · ${mebibytes(memory)} · ${mebibytes(disk)} disk`;

// Controls and formatting marks, but not the joiners that emoji and some scripts need.
const INVISIBLE = /[^\P{Cc}\n\t]|[^\P{Cf}\u200c\u200d]|(?<!\P{ASCII})[\u200c\u200d]/gu;

/** Spell out the characters that could hide text, or turn it round. */
export const plain = (text) => text.replace(INVISIBLE, (found) => `\\u{${found.codePointAt(0).toString(16)}}`);

export function command(given) {
  const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
  return plain(Array.isArray(given) ? given.map(quoted).join(" ") : given);
}
