-- Ask, for some time, that whoever has a build of this key publish it now.
call('ZREMRANGEBYSCORE', key('shared_builds_wanted'), '-inf', now)
call('ZADD', key('shared_builds_wanted'), now + args.time, args.key)
