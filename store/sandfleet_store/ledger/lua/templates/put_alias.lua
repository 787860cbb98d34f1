-- Let a template stand in for an image. Returns false if the tenant has `most` other aliases, or its quota's refusal.
local name = key('aliases', args.tenant)
local before = call('HGET', name, args.image)
if before then
  if cjson.decode(before).template == args.template then return 'true' end
elseif call('HLEN', name) >= args.most then
  return 'false'
else
  local refusal = small_record_refusal(args.tenant)
  if refusal then return cjson.encode(refusal) end
end
call('HSET', name, args.image, cjson.encode({format = args.format, template = args.template}))
set_charge(name, args.tenant, memory_of(name), 0)
audit(args.tenant, {event = 'template.aliased', subject = string.match(args.template, '^[^@]*'),
                    template = args.template, image = args.image, actor = args.actor})
return 'true'
