-- The next ids of an index, newest first, with their sequence numbers and the bytes of their records.
-- It stops once these pass `bytes`, and reads no field's value, so a large record costs it nothing.
local found, total = {}, 0
local entries = call('ZREVRANGEBYSCORE', key(args.index, args.owner), args.before and '(' .. args.before or '+inf', '-inf',
                     'WITHSCORES', 'LIMIT', 0, args.most)
for i = 1, #entries, 2 do
  local record, size = key(args.kind, entries[i]), 0
  for _, field in ipairs(call('HKEYS', record)) do
    if field ~= 'spec' then size = size + call('HSTRLEN', record, field) end
  end
  found[#found + 1], total = {entries[i], entries[i + 1], size}, total + size
  if total >= args.bytes then break end
end
return cjson.encode({found = found, last = #entries < 2 * args.most and 2 * #found == #entries})
