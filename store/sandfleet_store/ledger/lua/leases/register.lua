-- Give a worker a new lease. A worker locks its home, so a second lease from the same home proves that the
-- first holder is gone, and its jobs need not wait for the lease to run out.
local name = key('worker', args.name)
local old = hash(name)
if old.lease and old.lease ~= args.lease then
  if old.home ~= args.home and tonumber(old.seen) + old.lease_time > now then return 'false' end
  end_lease(args.name, 'worker ' .. args.name .. ' was restarted')
end
if old.lease ~= args.lease then
  call('DEL', name)
  -- A drain and a quarantine outlive a lost lease, but not a restart of the worker.
  for _, field in ipairs({'draining', 'stopping', 'quarantined', 'streak', 'fault_job', 'fault_tenants', 'last_fault'}) do
    if old[field] and old.process == args.process then call('HSET', name, field, old[field]) end
  end
  for field, value in pairs(args) do call('HSET', name, field, value) end
  call('HSET', name, 'seen', now, 'consuming', 0, 'stock', '{}')
  mark('worker', args.name)
  call('SADD', key('workers'), args.name)
  call('ZREM', key('offline'), args.name)
  call('ZADD', key('leases'), now + args.lease_time, args.name)
end
return 'true'
