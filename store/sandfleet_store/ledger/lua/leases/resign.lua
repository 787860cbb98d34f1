-- A worker hands its lease back as it stops.
if call('HGET', key('worker', args.name), 'lease') == args.lease then
  end_lease(args.name, 'worker ' .. args.name .. ' was stopped')
end
