-- Call before deleting an object or a prefix. Returns true if a backup may refer to it, and then it is deleted later.
-- Its tenant pays for it no longer. `expired` is for a list of archived jobs, which are hidden from then on.
if not call('ZSCORE', key('deferred'), args.name) then
  local backup = table.remove(kept_backups())
  local is_released = tonumber(call('ZSCORE', key('garbage'), args.name) or -1) == RELEASED
  if is_released or not backup or not may_refer_to(backup, args.name) then return 'false' end
  call('ZREM', key('garbage'), args.name)  -- first, as a full Redis takes only writes that free
  call('ZADD', key('deferred'), backup, args.name)
end
call('ZREM', key('garbage'), args.name)
refund(args.name)
if args.expired and args.expired > tonumber(call('GET', key('expired')) or 0) then call('SET', key('expired'), args.expired) end
return 'true'
