-- End the leases that have run out, and return their workers.
-- Servers run this several times a second, so a gap between two runs means that Redis was away, and that
-- workers could not renew. Each then gets one full lease from its return.
local pulse = hash(key('pulse'))
local back = tonumber(pulse.back or 0)
if now - (pulse.last or 0) > args.gap then back = now end
call('HSET', key('pulse'), 'last', now, 'back', back)

local expired = {}
for _, name in ipairs(due('leases', 100)) do
  if back + call('HGET', key('worker', name), 'lease_time') <= now then
    end_lease(name, 'worker ' .. name .. ' stopped answering')
    expired[#expired + 1] = name
  end
end
return cjson.encode(expired)
