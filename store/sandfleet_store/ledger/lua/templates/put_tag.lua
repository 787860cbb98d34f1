-- Give a tag to a version. Returns the tag as it is stored; null if there is no such version; false if the template
-- has `most` other tags; or the refusal of the tenant's quota.
local tags = key('tags', args.tenant, args.name)
if call('HEXISTS', key('versions', args.tenant, args.name), args.version) == 0 then return end
if call('HEXISTS', tags, args.tag) == 0 then
  if call('HLEN', tags) >= args.most then return 'false' end
  local refusal = small_record_refusal(args.tenant)
  if refusal then return cjson.encode(refusal) end
end
set_tag(args.tenant, args.name, args.tag, args.version, args.actor)
return cjson.encode(call('HGET', tags, args.tag))
