-- End a job that is not running. A running one is marked, and its worker ends it with its logs.
local job = load_job(args.id)
if not job or job.tenant ~= args.tenant or job.finished then return 'null' end
if job.token then
  call('HSET', job.key, 'cancel', 1)
  nudge(job.worker)
else
  if job.worker then unassign(job) end
  leave_lane(job)
  call('ZREM', key('backoff'), job.id)
  finish(job, 'cancelled', 'cancelled on request')
  wake()  -- room may have been held for it
end
return 'null'
