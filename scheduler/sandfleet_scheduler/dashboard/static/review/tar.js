// List a plain tar without loading all of it. An approver relies on this list, so it refuses whatever two programs
// might read differently.

const BLOCK = 512;
const LONGEST_HEADER = 1 << 20;
const KINDS = { 0: "file", "\0": "file", 7: "file", 1: "hard link", 2: "link", 5: "folder" };
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

export class UnreadableArchive extends Error {}

const text = (field) => decoder.decode(field.includes(0) ? field.subarray(0, field.indexOf(0)) : field);
const sum = (field) => field.reduce((a, b) => a + b, 0);
const padded = (size) => Math.ceil(size / BLOCK) * BLOCK;

function demand(condition, problem = "it has a header that is damaged or ambiguous") {
  if (!condition) throw new UnreadableArchive(problem);
}

function number(field) {
  if (field[0] === 0x80) return field.subarray(1).reduce((total, byte) => 256 * total + byte, 0); // GNU's form for large ones
  return /^[0-7]*$/.test(text(field).trim()) ? parseInt(text(field).trim() || "0", 8) : NaN;
}

/** The `LENGTH KEY=VALUE` lines of a pax header. */
function* paxRecords(body) {
  for (let rest = body; rest.length; ) {
    const digits = text(rest.subarray(0, 12)).match(/^(\d+) /)?.[1];
    demand(digits && digits > digits.length + 1 && digits <= rest.length);
    const [, name, value] = decoder.decode(rest.subarray(digits.length + 1, digits - 1)).match(/^([^=]*)=(.*)$/s) ?? [];
    demand(name);
    demand(!name.startsWith("GNU.sparse"), "it has a sparse file");
    if (["path", "linkpath", "size"].includes(name)) yield [name, value];
    rest = rest.subarray(Number(digits));
  }
}

function member(header, extended, offset) {
  const prefix = text(header.subarray(345, 500));
  demand(!prefix || text(header.subarray(257, 263)) === "ustar");
  demand(/^\d+$/.test(extended.get("size") ?? "0"));
  const path = extended.get("path") ?? [prefix, text(header.subarray(0, 100))].filter(Boolean).join("/");
  const size = Number(extended.get("size") ?? number(header.subarray(124, 136)));
  const kind = KINDS[String.fromCharCode(header[156])];
  demand(kind, "it has an entry that is no file, folder or link");
  demand(Number.isSafeInteger(size) && (size === 0 || (kind === "file" && !path.endsWith("/"))));
  // Python takes this for a folder whatever its extended path, and its content for further entries.
  demand(header[156] || !text(header.subarray(0, 100)).endsWith("/"));
  const target = kind.endsWith("link") ? (extended.get("linkpath") ?? text(header.subarray(157, 257))) : null;
  return { path, kind, target, size, offset, executable: kind === "file" && (number(header.subarray(100, 108)) & 0o111) > 0 };
}

/** `read(offset, size)` gives bytes of the archive. A member's `offset` is that of its content. */
export async function* members(read) {
  let extended = new Map();
  for (let offset = 0; ; ) {
    const header = await read(offset, BLOCK);
    const checksum = header.subarray(148, 156);
    const foreign = offset ? undefined : "it is compressed, or no POSIX or GNU tar archive";
    demand(header.length === BLOCK, foreign ?? "it is cut short");
    if (!header.some(Boolean)) return;
    demand(number(checksum) === sum(header) - sum(checksum) + 8 * 32, foreign);
    // Without this mark, a build takes it for compressed if its first name begins as such a file does.
    demand(offset || text(header.subarray(257, 262)) === "ustar", foreign);
    offset += BLOCK;
    const type = String.fromCharCode(header[156]);
    if (!"xgLK".includes(type)) {
      const found = member(header, extended, offset);
      yield found;
      [offset, extended] = [offset + padded(found.size), new Map()];
      continue;
    }
    const size = number(header.subarray(124, 136));
    demand(size <= LONGEST_HEADER);
    const body = await read(offset, size);
    for (const [name, value] of "xg".includes(type) ? paxRecords(body) : [[type === "L" ? "path" : "linkpath", text(body)]]) {
      demand(type !== "g" && !extended.has(name));
      extended.set(name, value);
    }
    offset += padded(size);
  }
}
