-- A job's command has ended or could not be frozen, so the scheduler must find room elsewhere.
local job = fenced_job()
if job then
  call('HDEL', job.key, 'preempt')
  call('ZREM', key('preemptible'), job.id)
  wake_scheduler()
end
