-- What backups keep in the object store. `backups` has the id of each, which is its instant, by when it is kept until.
-- `deferred` has each object or prefix that would have been deleted, by the newest backup that may refer to it.

-- Oldest first.
local function kept_backups()
  local ids = call('ZRANGEBYSCORE', key('backups'), string.format('(%d', now), '+inf')
  for i, id in ipairs(ids) do ids[i] = tonumber(id) end
  table.sort(ids)
  return ids
end

-- The key of a part or an upload ends in the newest backup before it. A job's id starts with a server's time.
local CLOCK_SKEW = 3600000
local function may_refer_to(backup, name)
  local made = string.match(name, '^jobs/[^/]+/%a+_(' .. string.rep('%x', 11) .. ')')
  if made then return tonumber(string.sub(made, 1, 5), 16) * 16 ^ 6 + tonumber(string.sub(made, 6), 16) - CLOCK_SKEW < backup end
  return tonumber(string.match(name, '%-after(%d+)$') or 0) < backup
end

-- Garbage with this time has been through `deferred`, and no backup needs it.
local RELEASED = 0

-- `restores` has the instant of each backup that this ledger was restored from, by the time of the restore.
local function was_undone(time)
  for _, instant in ipairs(call('ZRANGEBYSCORE', key('restores'), string.format('(%d', time), '+inf')) do
    if tonumber(instant) < time then return true end
  end
  return false
end
