-- Record an object before it is written, so that it is collected if its upload never completes.
call('ZADD', key('garbage'), now + args.complete_within, args.object)
return 'null'
