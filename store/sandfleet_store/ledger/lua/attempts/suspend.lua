-- Queue a preempted job again, at its first place, to go on from its pending snapshot. ARGV[2] is its result
-- so far, which stands if it is cancelled before then.
local job = fenced_job()
if not job then return 'false' end
call('HSET', job.key, 'result', ARGV[2], 'log:' .. job.attempts, log_token(job) .. ' ' .. args.stored)
call('DEL', key('tail', job.id, job.attempts))
if job.cancel then
  end_attempt(job, 'cancelled', job.cancel)
  return 'true'
end
hold_snapshot(job, 'resume', job.pending)
unassign(job)
set_state(job, 'suspended')
call('HINCRBY', job.key, 'suspensions', 1)
call('HSET', job.key, 'queued', now)
choose_lane(job)
enter_lane(job)
add_to_counter('suspensions', 1)
announce('log:' .. job.id)
return 'true'
