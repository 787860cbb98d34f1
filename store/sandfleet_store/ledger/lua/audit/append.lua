-- Add events to a tenant's audit trail.
for _, event in ipairs(args.events) do audit(args.tenant, event) end
