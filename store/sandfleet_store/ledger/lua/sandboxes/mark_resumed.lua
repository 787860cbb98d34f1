-- The caller of `resume` has seen a sandbox run, so its lifetime may end it again.
local job = load_job(args.id)
if job and job.live then call('HDEL', job.key, 'resuming') end
