-- Add events to a tenant's audit trail. A worker may have kept some through a restore.
for _, event in ipairs(args.events) do
  if not is_of_undone_tenant(args.tenant, event.id) then audit(args.tenant, {more = event.more}) end
end
