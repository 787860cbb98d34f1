-- Hold a job or sandbox that a rule has come to cover while it was queued. Its claim counts as no attempt.
local job = fenced_job()
if not job then return end
unassign(job)
call('HDEL', job.key, 'log:' .. job.attempts)
if call('HINCRBY', job.key, 'attempts', -1) == 0 then call('HDEL', job.key, 'started') end
if job.cancel then return finish(job, 'cancelled', job.cancel) end
if job.start_by then call('ZADD', key('start_by'), job.start_by, job.id) end
set_state(job, 'held')
if job.grades then call('ZADD', key('jobs', job.tenant), job.seq, job.id) end  -- or no approver would find it
call('HSET', job.key, 'held', args.reason)
audit(job.tenant, {event = kind_of(job) .. '.held', subject = job.id, held = args.reason})
announce('log:' .. job.id)
