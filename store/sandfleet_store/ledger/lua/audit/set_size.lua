-- Set the size of a tenant's stored audit trail, unless it has grown since it was measured at `seq`.
if tonumber(call('HGET', key('audit_head', args.tenant), 'seq') or 0) == args.seq then
  add_bytes(args.tenant, 'audit_bytes', args.size - (call('HGET', key('tenant', args.tenant), 'audit_bytes') or 0))
end
