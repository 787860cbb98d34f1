-- Count a tenant's stored bytes, as they were at the last sample, for the time since then. Any server may do so at any time.
-- It takes a day at most, and returns whether more time is left. Time before `keep` is not counted.
local at, bytes = string.match(call('HGET', key('usage_sampled'), args.tenant) or '0 0', '(%S+) (%S+)')
at, bytes = tonumber(at), tonumber(bytes)
if at > now then return end  -- the clock was set back
local from = bytes > 0 and math.max(at, now - args.keep) or now
local to = math.min(from + DAY, now)
add_to_hours(args.tenant, '[null,{}]', {[AMOUNT.kept] = math.floor(bytes * (to - from) / 1000 + 0.5)}, from, to)
if to == now then bytes = stored_by(args.tenant) end
if bytes > 0 then
  call('HSET', key('usage_sampled'), args.tenant, string.format('%.0f %.0f', to, bytes))
else
  call('HDEL', key('usage_sampled'), args.tenant)
end
return cjson.encode(to < now)
