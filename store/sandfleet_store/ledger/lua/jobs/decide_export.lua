-- Approve or reject the export of a job's artifacts. Returns the verdict that stands. It has a key of its
-- own, since the job's record may be in the archive.
local name = key('export', args.id)
if call('SET', name, args.verdict, 'NX', 'PX', args.keep) then
  count_expiring(args.tenant, name)
  audit(args.tenant, {event = 'artifacts.' .. args.verdict, subject = args.id, actor = args.actor, note = args.note})
  tell_dependants('export:' .. args.id, function() return {verdict = args.verdict} end)
end
return cjson.encode(call('GET', name))
