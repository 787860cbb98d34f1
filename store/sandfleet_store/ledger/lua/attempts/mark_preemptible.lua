-- A preemptible job's command runs, so from now on it can be frozen at once.
local job = fenced_job()
if job then
  call('ZADD', key('preemptible'), cjson.decode(job.lane)[1], job.id)
  wake_scheduler()
end
