-- End the leases that have run out, and return their workers.
-- Servers run this several times a second, so a gap between two runs may mean that Redis was away.
local KEPT_GAPS = 1000
local last = call('HGET', key('pulse'), 'last') or 0
-- A server of 0.1.0 sets only `last`. See `backups/find_old_release`.
if last ~= (call('HGET', key('pulse'), 'own') or 0) then call('HSET', key('pulse'), 'old', last) end
call('HSET', key('pulse'), 'last', now, 'own', now)
if now - last > args.gap then
  call('HSET', key('pulse'), 'back', now)
  call('ZADD', key('gaps'), now, last)
  call('ZREMRANGEBYRANK', key('gaps'), 0, -KEPT_GAPS - 1)
end

local expired = {}
for _, name in ipairs(due('leases', 100)) do
  local seen, lease_time = unpack(call('HMGET', key('worker', name), 'seen', 'lease_time'))
  if deadline_after_outages(tonumber(seen), tonumber(lease_time)) <= now then
    end_lease(name, 'worker ' .. name .. ' stopped answering')
    expired[#expired + 1] = name
  end
end
return cjson.encode(expired)
