-- Remove an ended job at its tenant's request, and make its objects garbage. An archived one comes with `size`,
-- and with the `list` that it counts under. Returns false for one that has moved to the archive meanwhile,
-- and 'needed' while an unfinished job takes its artifacts.
-- The verdict on its export stays, since that also decides who may start from its snapshot.
local REMEMBER = 600000  -- for those who have read its record already
local job, removed = load_job(args.id), key('removed', args.id)
if call('EXISTS', removed) == 1 or call('ZSCORE', key('garbage'), args.prefix) then return 'true' end
if call('HEXISTS', key('readers'), args.id) == 1 then return '"needed"' end
local size = args.size
if job then
  size = select(3, charge_of(job.key))
  drop_job(job)
elseif not size then
  return 'false'
elseif args.list then
  add_to_archive(args.tenant, args.list, 0, 0 - size)
end
call('ZREM', key('webhooks'), args.tenant .. ':' .. args.id)
call('HDEL', key('webhook_tries'), args.tenant .. ':' .. args.id)
call('HDEL', key('webhook_changes'), args.tenant .. ':' .. args.id)
call('SET', removed, args.prefix, 'PX', math.max(REMEMBER, args.remember or 0))
call('ZADD', key('garbage'), now, args.prefix)
set_charge(args.prefix, args.tenant, 0, size)

-- Its idempotency key and its item of a batch would name a job that is gone, so each runs again.
local function names_it(entry) return entry and string.match(entry, '%S+') == args.id end
local once = args.once and key('once', args.tenant, args.once)
if once and names_it(call('GET', once)) then delete_expiring(once) end
if args.item and names_it(call('HGET', key('items', args.batch), args.item)) then
  call('HSET', key('items', args.batch), args.item, args.id .. ' ' .. args.state .. ' 0')
end
audit(args.tenant, {event = args.kind .. '.removed', subject = args.id, actor = args.actor})
return 'true'
