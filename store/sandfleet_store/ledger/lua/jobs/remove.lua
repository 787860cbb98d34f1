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
local once = args.once and key('once', args.tenant, args.once)
if once and string.match(call('GET', once) or '', '%S+') == args.id then delete_expiring(once) end
local entry = args.item and read_entry(args.batch, args.item)
if entry and entry.id == args.id then
  write_entry(args.batch, args.item, {id = args.id, state = args.state, ended = 0, mark = entry.mark})
end
audit(args.tenant, {event = args.kind .. '.removed', subject = args.id, actor = args.actor})
return 'true'
