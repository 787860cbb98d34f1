-- Make a new sandbox that waits for room a frozen one. The snapshot that it starts from is all that it is yet.
local job = load_job(args.id)
if job and job.state == 'queued' and job.source and not (job.worker or job.waits) and tonumber(job.attempts) == 0 then
  leave_lane(job)
  set_state(job, 'frozen')
  announce('log:' .. job.id)
  wake_scheduler()  -- room may have been held for it
end
