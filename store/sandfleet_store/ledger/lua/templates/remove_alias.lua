-- Remove an image's alias, if it has one.
local name = key('aliases', args.tenant)
local stored = call('HGET', name, args.image)
if not stored then return end
call('HDEL', name, args.image)
if call('EXISTS', name) == 1 then set_charge(name, args.tenant, memory_of(name), 0) else refund(name) end
local template = cjson.decode(stored).template
audit(args.tenant, {event = 'template.unaliased', subject = string.match(template, '^[^@]*'),
                    template = template, image = args.image, actor = args.actor})
