-- A link to an artifact was signed, and works for `keep`. The link itself is not stored.
call('ZADD', key('linked'), 'GT', now + args.keep, 'artifacts')
audit(args.tenant, {event = 'artifact.linked', subject = args.job, actor = args.actor, more = args.more})
