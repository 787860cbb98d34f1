-- A job's VM is saved on its worker's disk and gone. Its room is free, and the worker keeps the job until
-- the snapshot is stored.
local job = fenced_job()
if job and not job.roomless then
  use_resources(job, -1)
  call('HSET', job.key, 'roomless', 1)
  call('ZREM', key('preemptible'), job.id)
  set_state(job, 'suspended')
  announce('log:' .. job.id)
  wake_scheduler()
end
