-- A sandbox's VM is ready for calls. From here on, losing its worker loses its state.
local job = fenced_job()
if not job then return 'false' end
local worker = hash(key('worker', job.worker))
call('HSET', job.key, 'live', 1, 'faults', 0, 'address', worker.address, 'last_worker', job.worker,
  'vmm', worker.vmm, 'accel', worker.accel, 'start', args.start)
call('HDEL', job.key, 'disk_only')
call('HDEL', key('worker', job.worker), 'streak', 'fault_job')
announce('log:' .. job.id)
return 'true'
