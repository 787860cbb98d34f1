-- Give a snapshot its labels, unless it is gone.
if call('EXISTS', key('snapshot', args.id)) == 1 then
  call('HSET', key('snapshot', args.id), 'labels', args.labels)
  count_snapshot(args.id)
end
