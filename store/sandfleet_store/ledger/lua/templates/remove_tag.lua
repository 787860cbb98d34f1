-- Remove a tag, if the template has it. Its version stays.
if call('HDEL', key('tags', args.tenant, args.name), args.tag) == 0 then return end
count_tags(args.tenant, args.name)
audit(args.tenant, {event = 'template.untagged', subject = args.name, tag = args.tag, actor = args.actor})
