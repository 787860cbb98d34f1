-- A suspended job's VM is about to run on. From here on a fault starts the job again, since resuming twice
-- would repeat what it did in between.
local job = fenced_job()
if not job then return 'false' end
call('HSET', job.key, 'live', 1)
call('HDEL', job.key, 'failed_resumes')
return 'true'
