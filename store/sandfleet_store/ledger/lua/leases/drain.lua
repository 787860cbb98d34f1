-- Stop or resume placing jobs on a worker. False means that no such worker is online, and 'stopping' that it cannot resume.
local name = key('worker', args.name)
if call('HEXISTS', name, 'lease') == 0 then return 'false' end
if args.draining then
  call('HSET', name, 'draining', 1)
elseif call('HEXISTS', name, 'stopping') == 1 then
  return '"stopping"'
else
  call('HDEL', name, 'draining', 'quarantined', 'streak', 'fault_job', 'fault_tenants')
end
mark('worker', args.name)
request_renewal(args.name)
wake_scheduler()
return 'true'
