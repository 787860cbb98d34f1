-- A sandbox's VM is ready for calls. From here on, its newest files are on its worker's disk alone.
local job = fenced_job()
if not job then return 'false' end
local worker = hash(key('worker', job.worker))
if call('HDEL', job.key, 'awaited') == 1 then  -- it goes on without the disk that it had when it was lost
  call('HSET', job.key, 'rollback', cjson.encode({
    at = now, cause = call('HGET', job.key, 'lost_cause'),
    snapshot = job.source, snapshot_at = call('HGET', key('snapshot', job.source), 'created'),
  }))
  postpone_expiry(job.source, job.keep)  -- that disk may yet turn up, with only its newest layers
  add_to_counter('sandbox_rollbacks', 1)
  audit(job.tenant, {event = 'sandbox.rolled_back', subject = job.id, snapshot = job.source})
end
if not job.live then observe_start(job, args.start, args.bounds) end
call('HSET', job.key, 'live', 1, 'last_run', job.token, 'faults', 0, 'address', worker.address,
  'last_worker', job.worker, 'vmm', worker.vmm, 'accel', worker.accel, 'start', args.start)
call('HDEL', job.key, 'disk_only', 'boots', 'trace')
if #volume_lines(job) > 0 then call('HSET', job.key, 'unsaved', '') end  -- until a freeze or its end saves them
call('HDEL', key('worker', job.worker), 'streak', 'fault_job', 'fault_tenants')
report_change(job, 'running')
announce('log:' .. job.id)
return 'true'
