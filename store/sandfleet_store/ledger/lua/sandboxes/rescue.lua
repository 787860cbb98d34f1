-- A worker has the disk of a sandbox's run that has ended. Without `snapshot` it asks whether to store the disk,
-- which also keeps `resume` waiting. With `snapshot` it has stored it. Returns 'store', 'wait' while the ledger
-- has that run as live, 'unknown' if it has no such sandbox, and 'done' once the worker may remove the disk.
local snapshot = args.snapshot and hash(key('snapshot', args.snapshot))
if snapshot and not snapshot.id then return '"store"' end  -- it was collected meanwhile
local job = load_job(args.id)
if not job then
  if call('EXISTS', key('removed', args.id)) == 1 or is_of_undone_tenant(args.tenant, args.id) then return '"done"' end
  if not snapshot then return '"unknown"' end
  keep_snapshot(snapshot.id, args.keep)
  return '"done"'
end
local last_run, last_worker, rollback = unpack(call('HMGET', job.key, 'last_run', 'last_worker', 'rollback'))
if job.finished or job.cancel or is_run_saved(job, args.token) then return '"done"' end
if args.attempt and args.attempt <= tonumber(call('HGET', job.key, 'reset_after') or 0) then return '"done"' end
if job.token == args.token then return '"wait"' end
if last_run ~= args.token and not args.was_live then return '"done"' end

-- It is the newest if no run came after it. A failover of Redis may have lost its own start.
local newest = last_run == args.token or ((last_run or '') == args.previous and job.state ~= 'held' and not job.parent)
local UNRECORDED = 'Redis lost the record of a run'
if not newest then
  if not snapshot then return '"store"' end
  keep_snapshot(snapshot.id, args.keep)
  rollback = rollback and cjson.decode(rollback) or {at = now, cause = UNRECORDED}
  rollback.rescued = snapshot.id
  call('HSET', job.key, 'rollback', cjson.encode(rollback))
  audit(job.tenant, {event = 'sandbox.rescued', subject = job.id, snapshot = snapshot.id, late = true})
  return '"done"'
end
if job.live then return '"wait"' end

if last_run ~= args.token then
  call('HSET', job.key, 'last_run', args.token, 'lost_cause', UNRECORDED)
  -- That run may have gone back past the disk which it will now replace.
  if job.source and call('HEXISTS', job.key, 'rescued') == 1 then keep_snapshot(job.source, args.keep) end
end
if job.state ~= 'lost' then  -- it was about to go on from an older snapshot
  if job.worker then
    request_renewal(job.worker)
    unassign(job)
  end
  leave_lane(job)
  call('ZREM', key('backoff'), job.id)
  set_state(job, 'lost')
  call('HDEL', job.key, 'not_before')
  call('HSET', job.key, 'reason', call('HGET', job.key, 'lost_cause'))
  announce('log:' .. job.id)
end
if not snapshot then
  call('HSET', job.key, 'awaited', now)
  return '"store"'
end

hold_snapshot(job, 'source', snapshot.id)
call('HSET', key('snapshot', snapshot.id), 'expires', now)  -- like a freeze's, it lasts while it is needed
keep_snapshot(snapshot.id, 0)
call('HDEL', job.key, 'awaited')
call('HSET', job.key, 'rescued', now)
mark_run_saved(job, last_worker or '', args.token)
if not snapshot.disk_only then  -- its processes were saved too, so nothing is lost
  set_state(job, 'frozen')
  call('HDEL', job.key, 'reason')
end
audit(job.tenant, {event = 'sandbox.rescued', subject = job.id, snapshot = snapshot.id})
announce('log:' .. job.id)
return '"done"'
