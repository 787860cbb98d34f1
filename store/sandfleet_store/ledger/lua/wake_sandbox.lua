-- Queue a sandbox that is in the state `state`, to go on from its last snapshot.
local job = load_job(args.id)
if not job or job.state ~= args.state or not job.source or job.worker then return 'null' end
if job.state == 'queued' then
  leave_lane(job)
  call('ZREM', key('backoff'), job.id)
else
  call('HSET', job.key, 'woken_from', job.state, 'queued', now, 'faults', 0)
  set_state(job, 'queued')
end
call('HDEL', job.key, 'reason', 'not_before', 'disk_only')
if args.disk_only then call('HSET', job.key, 'disk_only', 1) end
choose_lane(job)
enter_lane(job)
announce('log:' .. job.id)
return 'null'
