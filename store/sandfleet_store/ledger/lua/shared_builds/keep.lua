-- These builds are in use.
for _, id in ipairs(args.ids) do call('ZADD', key('shared_builds_used'), 'XX', now, id) end
