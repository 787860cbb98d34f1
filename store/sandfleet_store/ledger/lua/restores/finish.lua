-- Open a restored ledger. `backups` are those that the store still keeps, which may be newer than this one.
local KEPT_RESTORES = 100
call('DEL', key('backups'), key('verified'))
local last = tonumber(args.backup)
for id, kept_until in pairs(args.backups) do
  call('ZADD', key('backups'), kept_until, id)
  last = math.max(last, tonumber(id))
end
call('SET', key('last_backup'), last)
call('ZADD', key('restores'), now, args.backup)
call('ZREMRANGEBYRANK', key('restores'), 0, -KEPT_RESTORES - 1)
for _, tenant in ipairs(call('SMEMBERS', key('tenants'))) do call('HSETNX', key('tenant', tenant), 'first_restore', now) end
call('SET', key('unswept'), now)
-- Workers may remember the revisions, and the builds named after them, that came after the backup.
call('SET', key('shared_builds_revision'), math.max(now, (call('GET', key('shared_builds_revision')) or 0) + 1))
call('SET', key('format'), args.format)
call('DEL', key('copying'))
