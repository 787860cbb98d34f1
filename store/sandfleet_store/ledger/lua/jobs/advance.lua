-- Cancel the jobs whose `queue_timeout` is over, and do what the ends of jobs have left for the jobs that wait.
-- Returns true while there may be more.
local STEP = 200
local late = due('start_by', STEP)
for _, id in ipairs(late) do
  local job = load_job(id)
  call('ZREM', key('start_by'), id)
  if job and not job.finished and job.attempts == '0' then
    call('HSET', job.key, 'runs_again', 1)
    cancel_job(job, 'it did not start within its `queue_timeout`', true)
  end
end
pending.follow_ups = true
local more = follow_up()
pending.follow_ups = false
return cjson.encode(more or #late == STEP)
