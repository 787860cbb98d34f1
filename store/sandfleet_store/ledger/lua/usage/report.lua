-- Count what a run has used since its last report. `reading` has its totals, so a repeated or late report adds nothing.
-- The `last` report closes the meter. There is no fence: a run that has lost its job has still run.
local name = key('meter', args.id, args.token)
local tenant, work, at, reading = unpack(call('HMGET', name, 'tenant', 'work', 'at', 'reading'))
if not tenant then return end
local counted, more = parse_amounts(reading), parse_amounts(args.reading)
for i = 1, AMOUNT.written do more[i] = math.max(more[i] - (counted[i] or 0), 0) end
add_to_hours(tenant, work, more, math.max(tonumber(at), now - METER_LASTS), now)
add_to_record(args.id, more)
if args.last then
  call('DEL', name)
else
  call('HSET', name, 'at', now, 'reading', plus_amounts(reading, more, AMOUNT.peak))
  call('PEXPIRE', name, METER_LASTS)
end
