-- Store the keyring under one fleet key. Refused unless what it was made from is still there: `seen`, or else
-- nothing. With a new `generation` it is a rotation, and no other fleet key keeps the keyring.
local name = key('keyring')
local current = call('HVALS', name)
local unchanged = not args.seen and #current == 0
for _, wrapped in ipairs(current) do unchanged = unchanged or wrapped == args.seen end
if not unchanged then return end
if args.generation then
  call('DEL', name)
  local rotation = hash(key('rotation'))
  local overlaps = {[rotation.generation or '0'] = now + args.overlap}
  for generation, ends in pairs(cjson.decode(rotation.overlaps or '{}')) do
    if ends > now then overlaps[generation] = math.min(ends, now + args.overlap) end
  end
  call('HSET', key('rotation'), 'generation', args.generation, 'overlaps', cjson.encode(overlaps), 'unfinished', args.own)
end
call('HSET', name, args.own, args.wrapped)
