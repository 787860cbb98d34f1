-- Store a token for `keep`, or revoke it if there is no `stored`.
local name = key('token', args.id)
if args.stored then
  call('SADD', key('tokens', args.tenant), args.id)
  call('SET', name, args.stored, 'PX', args.keep)
  count_expiring(args.tenant, name)
else
  delete_expiring(name)
end
