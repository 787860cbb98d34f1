-- Pause a sandbox. One that is paused stays as it is.
local job = load_job(args.id)
if job and not (job.finished or job.cancel or job.paused or job.state == 'held') then
  pause_sandbox(job, args.what, args.keep, args.actor)
end
