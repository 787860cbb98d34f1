-- Count a list of archived jobs that an earlier release wrote, once. `sizes` has each tenant's bytes.
if call('ZADD', key('counted_archives'), 'NX', args.last, args.list) == 1 then
  for tenant, size in pairs(args.sizes) do
    if not call('ZSCORE', key('archives', tenant), args.list) then add_to_archive(tenant, args.list, args.last, size) end
  end
end
