-- Hide a snapshot at once. It is collected as soon as nothing holds it.
if call('EXISTS', key('snapshot', args.id)) == 1 then
  call('HSET', key('snapshot', args.id), 'hidden', 1, 'expires', now)
  call('ZADD', key('snapshot_expiry'), now, args.id)
end
