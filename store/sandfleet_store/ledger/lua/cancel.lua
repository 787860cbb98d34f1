-- Cancel a job, or destroy a sandbox.
local job = load_job(args.id)
if job and job.tenant == args.tenant and not job.finished then cancel(job, args.reason) end
return 'null'
