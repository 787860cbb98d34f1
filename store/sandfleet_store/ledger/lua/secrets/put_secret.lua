-- Store a secret, or remove it if there is no `stored`. With `seen`, only if that is still its content.
-- A value sealed with the key `generation` is refused once a rotation has retired that.
if args.generation and args.generation < tonumber(call('HGET', key('rotation'), 'generation') or 0) then
  return '"rotated"'
end
local name = key('secrets', args.tenant)
local current = call('HGET', name, args.name)
if args.seen and current ~= args.seen then return '"changed"' end
if not args.stored then
  if not current then return '"missing"' end
  call('HDEL', name, args.name)
elseif not current and call('HLEN', name) >= args.most then
  return '"full"'
else
  call('HSET', name, args.name, args.stored)
end
if args.event then audit(args.tenant, {event = args.event, subject = args.name, actor = args.actor, more = args.more}) end
return '"done"'
