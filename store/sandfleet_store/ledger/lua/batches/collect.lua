-- Remove the batches that have been idle longest, while they are past their time or there are too many items.
-- Returns true while there may be more.
local oldest = call('ZRANGE', key('idle_batches'), 0, 199, 'WITHSCORES')
for i = 1, #oldest, 2 do
  local idle, crowded = now - oldest[i + 1], tonumber(call('GET', key('batch_items')) or 0) > args.most_items
  if idle <= args.keep and not (crowded and idle > args.grace) then return 'false' end
  remove_batch(oldest[i])
end
return cjson.encode(#oldest > 0)
