-- The next ids of an index, newest first, with their sequence numbers and the bytes of their records. It looks at up to
-- `most`, and leaves out those that fail `sieve` (see `indexes.py`). It stops once the records that it has found and the
-- fields that it has searched pass `bytes`.
local sieve, found, total, seen = args.sieve, {}, 0, 0
local states = {}
for _, state in ipairs(sieve.states or {}) do states[state] = true end

local function has_all(text, parts)
  for _, part in ipairs(parts) do
    if not string.find(text, part, 1, true) then return false end
  end
  return true
end

local function passes(id, record)
  if sieve.states and not states[call('HGET', record, 'state')] then return false end
  if sieve.field and call('HEXISTS', record, sieve.field) == 0 then return false end
  if sieve.ended_since and tonumber(call('HGET', record, 'finished') or -1) < sieve.ended_since then return false end
  if not (sieve.texts or sieve.words) then return true end
  local summary = call('HGET', record, 'summary') or ''
  total = total + #summary
  return has_all(summary, sieve.texts or {}) and (not sieve.words or has_all(id .. string.lower(summary), sieve.words))
end

local entries = call('ZREVRANGEBYSCORE', key(args.index, args.owner), args.before and '(' .. args.before or '+inf', '-inf',
                     'WITHSCORES', 'LIMIT', 0, args.most)
for i = 1, #entries, 2 do
  local record, size = key(args.kind, entries[i]), 0
  seen = seen + 1
  if passes(entries[i], record) then
    for _, field in ipairs(call('HKEYS', record)) do
      if field ~= 'spec' then size = size + call('HSTRLEN', record, field) end
    end
    found[#found + 1], total = {entries[i], entries[i + 1], size}, total + size
  end
  if total >= args.bytes or #found == args.most_found then break end
end
local last = #entries < 2 * args.most and 2 * seen == #entries
return cjson.encode({found = found, seen = seen, size = total, cursor = not last and entries[2 * seen] or nil})
