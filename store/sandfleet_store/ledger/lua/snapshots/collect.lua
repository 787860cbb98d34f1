-- Drop the snapshots that have expired and that nothing holds, and the parts and packs that nothing needs.
-- A snapshot lists every part that it needs, its parents' too. Returns true while there may be more.
local MOST_WORK = 5000
local work = 0
for _, id in ipairs(due('snapshot_expiry', 200)) do
  local snapshot = hash(key('snapshot', id))
  call('ZREM', key('snapshot_expiry'), id)  -- one that is held comes back when it is let go
  work = work + 1
  if tonumber(snapshot.holds) == 0 then
    call('DEL', key('snapshot', id))
    refund(key('snapshot', id))
    call('ZREM', key('snapshots', snapshot.tenant), id)
    for _, name in ipairs(cjson.decode(snapshot.parts)) do work = work + use_part(load_part(name), snapshot.tenant, -1) end
  end
  if work > MOST_WORK then return 'true' end
end

for index, keep in pairs({parts = args.keep_parts, shared_parts = args.keep_shared}) do
  for _, name in ipairs(call('ZRANGEBYSCORE', key(index), '-inf', now - keep, 'LIMIT', 0, 500)) do
    local part = load_part(name)
    call('ZREM', key(index), name)
    local is_unused = part and part.users == '0' and (part.lists or '0') == '0'
    work = work + (is_unused and discard_part(part) or 1)
    if work > MOST_WORK then return 'true' end
  end
end
return cjson.encode(work > 0)
