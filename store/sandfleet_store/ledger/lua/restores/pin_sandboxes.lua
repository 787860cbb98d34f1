-- One step through a tenant's sandboxes. One that was not running stays as the backup has it: no run since then
-- counts as its next, so the disk of such a run becomes a snapshot of its own. See `sandboxes/rescue`.
local cursor, found = unpack(call('ZSCAN', key('sandboxes', args.tenant), args.cursor, 'COUNT', 300))
for i = 1, #found, 2 do
  local job = load_job(found[i])
  if job and job.source and not (job.finished or job.live) and call('HEXISTS', job.key, 'awaited') == 0 then
    call('HSET', job.key, 'last_run', 'restore-' .. args.restore)
  end
end
return cjson.encode({cursor = cursor})
