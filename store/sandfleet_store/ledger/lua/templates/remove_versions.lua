-- Remove one version of a template, unless it is the current one, or the whole template. Jobs and sandboxes
-- that are pinned to a version hold it for themselves.
local templates, versions = key('templates', args.tenant), key('versions', args.tenant, args.name)
if args.version and call('HGET', templates, args.name) == args.version then return 'false' end
for number, id in pairs(hash(versions)) do
  if not args.version or number == args.version then
    call('HDEL', versions, number)
    release_snapshot(id)
  end
end
local tags = key('tags', args.tenant, args.name)
for tag, stored in pairs(hash(tags)) do
  if not args.version or string.match(stored, '%d+') == args.version then call('HDEL', tags, tag) end
end
count_tags(args.tenant, args.name)
if not args.version then
  call('HDEL', templates, args.name)
  call('HDEL', key('template_makers', args.tenant), args.name)
  call('HDEL', key('warm'), args.tenant .. '/' .. args.name)
end
audit(args.tenant, {event = 'template.removed', subject = args.name, version = tonumber(args.version), actor = args.actor})
return 'true'
