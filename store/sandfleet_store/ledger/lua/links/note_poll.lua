-- A watcher of the E2B front is being read. Returns its unanswered poll: an earlier one, unless `args.replace`.
local name = key('polls', args.sandbox)
local known = call('HGET', name, args.watcher)
if known and not args.replace then return cjson.encode(known) end
-- A sandbox has far fewer watchers, so these are of ids that name none.
if not known and call('HLEN', name) >= args.most then call('DEL', name) end
call('HSET', name, args.watcher, args.poll)
call('EXPIRE', name, args.keep)
return cjson.encode(args.poll)
