-- A segment is in the object store: replace its rows with its name in the day's entry. Only the first server's call counts.
local days = key('usage_days', args.tenant)
if (call('HGET', days, args.day) or '') ~= args.before then return end
if call('LREM', key('usage_segments', args.tenant), 1, args.id) == 0 then return end
call('HSET', days, args.day, args.after)
call('UNLINK', key('usage_rows', args.tenant, args.id))
