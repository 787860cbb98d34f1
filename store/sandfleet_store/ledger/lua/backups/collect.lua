-- Forget the backups whose time is up. What they kept passes to an older one that may refer to it, or becomes garbage.
-- Returns true while there may be more.
for _, id in ipairs(due('backups', 100)) do
  call('ZREM', key('backups'), id)
  call('ZADD', key('garbage'), RELEASED, args.notes .. id .. '.json')
end
local left, kept = 500, kept_backups()
for i = 0, #kept do
  local after, before = string.format('(%d', kept[i] or 0), kept[i + 1] and string.format('(%d', kept[i + 1]) or '+inf'
  for _, name in ipairs(call('ZRANGEBYSCORE', key('deferred'), after, before, 'LIMIT', 0, left)) do
    call('ZREM', key('deferred'), name)
    if kept[i] and may_refer_to(kept[i], name) then
      call('ZADD', key('deferred'), kept[i], name)
    else
      call('ZADD', key('garbage'), RELEASED, name)
    end
    left = left - 1
  end
  if left == 0 then return 'true' end
end
return 'false'
