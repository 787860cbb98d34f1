-- Refund a tenant's share of lists of archived jobs, which are deleted.
for _, list in ipairs(args.lists) do add_to_archive(args.tenant, list, 0, -math.huge) end
