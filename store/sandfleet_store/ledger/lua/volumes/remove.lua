-- Remove a volume at its tenant's request. Returns its holder instead, if it has one. Attempts keep what they have mounted.
local holder = first_in(key('holders', args.tenant, args.name))
if holder then return cjson.encode(holder) end
if call('EXISTS', volume_key(args.tenant, args.name)) == 1 then
  remove_volume(args.tenant, args.name)
  audit(args.tenant, {event = 'volume.removed', subject = args.name, actor = args.actor})
end
