-- What backups keep in the object store. `backups` has the id of each, which is its instant, by when it is kept until.
-- `deferred` has each object or prefix that would have been deleted, by the newest backup that may refer to it.

-- Oldest first.
local function kept_backups()
  local ids = call('ZRANGEBYSCORE', key('backups'), string.format('(%d', now), '+inf')
  for i, id in ipairs(ids) do ids[i] = tonumber(id) end
  table.sort(ids)
  return ids
end

-- The id of a job or a sandbox starts with a server's time.
local function creation_time(id)
  local made = string.match(id, '^%a+_(' .. string.rep('%x', 11) .. ')')
  return made and tonumber(string.sub(made, 1, 5), 16) * 16 ^ 6 + tonumber(string.sub(made, 6), 16)
end

-- The key of a part or an upload ends in the newest backup before it.
local CLOCK_SKEW = 3600000
local function may_refer_to(backup, name)
  local made = creation_time(string.match(name, '^jobs/[^/]+/(.*)') or '')
  if made then return made - CLOCK_SKEW < backup end
  return tonumber(string.match(name, '%-after(%d+)$') or 0) < backup
end

-- Garbage with this time has been through `deferred`, and no backup needs it.
local RELEASED = 0

-- `restores` has the instant of each backup that this ledger was restored from, by the time of the restore.
-- With `before`, only earlier restores count.
local function was_undone(time, before)
  local last = before and '(' .. before or '+inf'
  for _, instant in ipairs(call('ZRANGEBYSCORE', key('restores'), string.format('(%d', time), last)) do
    if tonumber(instant) < time then return true end
  end
  return false
end

-- Whether a restore has undone a job or a sandbox together with its tenant. A tenant that has the name now is another.
local function is_of_undone_tenant(tenant, id)
  local made = creation_time(id)
  return made and call('EXISTS', key('job', id)) == 0 and was_undone(made, call('HGET', key('tenant', tenant), 'first_restore'))
end
