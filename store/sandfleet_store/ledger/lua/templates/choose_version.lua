-- Make a version of a template the one that new jobs get.
if call('HEXISTS', key('versions', args.tenant, args.name), args.version) == 0 then return 'false' end
call('HSET', key('templates', args.tenant), args.name, args.version)
audit(args.tenant, {event = 'template.chosen', subject = args.name, version = tonumber(args.version), actor = args.actor})
return 'true'
