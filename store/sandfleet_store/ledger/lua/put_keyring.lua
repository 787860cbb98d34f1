-- Store the keyring under one fleet key, and with `alone` under no other. Refused unless what it was made
-- from is still there: `seen`, or else nothing.
local name = key('keyring')
local current = call('HVALS', name)
local unchanged = not args.seen and #current == 0
for _, wrapped in ipairs(current) do unchanged = unchanged or wrapped == args.seen end
if not unchanged then return 'false' end
if args.alone then call('DEL', name) end
call('HSET', name, args.own, args.wrapped)
return 'true'
