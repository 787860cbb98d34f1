-- Count an attempt's artifacts before they are stored, so that none is missed if its worker dies.
-- Without a token, those of an ended job that an earlier release did not count.
local job = fenced_job()
if job and (args.token or job.finished) then
  call('HSET', job.key, 'artifacts:' .. job.attempts, args.size)
  count_job(job)
end
