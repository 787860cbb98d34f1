-- Revoke the preview URL `id` of a sandbox, or without an `id` all of them.
local index = key('previews', args.sandbox)
call('ZREMRANGEBYSCORE', index, '-inf', now - 1000)
for _, id in ipairs(args.id and {args.id} or call('ZRANGE', index, 0, -1)) do
  if call('ZREM', index, id) == 1 then
    delete_expiring(key('preview', id))
    announce('revoked:' .. id)
    audit(args.tenant, {event = 'preview.revoked', subject = args.sandbox, actor = args.actor, preview = id})
  end
end
local last = call('ZRANGE', index, -1, -1, 'WITHSCORES')[2]
if last then call('ZADD', key('linked'), last, args.sandbox) else call('ZREM', key('linked'), args.sandbox) end
