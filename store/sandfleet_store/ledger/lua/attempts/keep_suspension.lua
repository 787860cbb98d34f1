-- Make a suspended job's snapshot the one that it ends with, so that others can start from its files.
local job = fenced_job()
if not (job and job.resume) then return 'false' end
keep_snapshot(job.resume, job.keep)
call('HSET', job.key, 'snapshot', job.resume)
return cjson.encode(job.resume)
