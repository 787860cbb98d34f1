-- Ask the workers of these running jobs to freeze them.
for _, id in ipairs(args.ids) do
  if call('ZSCORE', key('preemptible'), id) and call('HSETNX', key('job', id), 'preempt', 1) == 1 then
    request_renewal(call('HGET', key('job', id), 'worker'))
  end
end
