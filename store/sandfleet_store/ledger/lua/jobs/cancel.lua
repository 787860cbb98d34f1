-- Cancel a job, or destroy a sandbox.
local job = load_job(args.id)
if job and job.tenant == args.tenant and not (job.finished or job.cancel) then
  audit(job.tenant, {event = kind_of(job) .. '.cancelled', subject = job.id, actor = args.actor})
  cancel_job(job, args.reason)
end
