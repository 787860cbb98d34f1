-- For each of these chunks, its pack, its slot and the pack's slots, or false. Keeps the packs long enough to be used.
local places = call('HMGET', key('chunks'), unpack(args.chunks))
for i = 1, #args.chunks do
  if places[i] then
    local pack, slot, slots = string.match(places[i], '(%S+) (%S+) (%S+)')
    call('ZADD', key('parts'), now, pack)
    places[i] = {pack, tonumber(slot), tonumber(slots)}
  end
end
return cjson.encode(places)
