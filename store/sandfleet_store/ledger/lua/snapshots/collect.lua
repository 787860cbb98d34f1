-- Drop the snapshots that have expired and that nothing holds, and the parts that no snapshot lists.
-- A snapshot lists every part that it needs, its parents' too. Returns true while there may be more.
local expired = due('snapshot_expiry', 200)
for _, id in ipairs(expired) do
  local snapshot = hash(key('snapshot', id))
  call('ZREM', key('snapshot_expiry'), id)  -- one that is held comes back when it is let go
  if tonumber(snapshot.holds) == 0 then
    call('DEL', key('snapshot', id))
    refund(key('snapshot', id))
    call('ZREM', key('snapshots', snapshot.tenant), id)
    for _, sha256 in ipairs(cjson.decode(snapshot.parts)) do
      if call('HINCRBY', key('part', sha256), 'users', -1) == 0 then
        local part = hash(key('part', sha256))
        call('ZADD', key(part.shared and 'shared_parts' or 'parts'), now, sha256)
        if not part.shared then call('HINCRBY', key('tenant', part.payer), 'snapshot_bytes', 0 - part.size) end
      end
    end
  end
end

local more = #expired > 0
for index, keep in pairs({parts = args.keep_parts, shared_parts = args.keep_shared}) do
  for _, sha256 in ipairs(call('ZRANGEBYSCORE', key(index), '-inf', now - keep, 'LIMIT', 0, 500)) do
    local part = hash(key('part', sha256))
    more = true
    call('ZREM', key(index), sha256)
    if tonumber(part.users) == 0 then discard(key('part', sha256), part.object) end
  end
end
return cjson.encode(more)
