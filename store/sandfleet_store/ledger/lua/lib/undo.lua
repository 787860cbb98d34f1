-- While a backup reads the ledger, each write first saves what it replaces. So the backup can read at its own pace,
-- and then undo in its copy all that has changed since it began. See `backups/copy.py`.
-- `copying` is 'watch ID' during that, 'read ID' while the backup reads what was saved, and 'restore ID' during a restore.
-- The hash `undo` has each changed key: its type if `undo:members:KEY` has old members, and ' whole' after that once
-- `undo:whole:KEY` has all of the key as it then was.
local copying = call('GET', key('copying'))

if args.restore and copying ~= 'restore ' .. args.restore then
  error(redis.error_reply('RESTORING another restore has taken over'))
elseif not (args.restore or args.takes_over) and copying and string.find(copying, '^restore') then
  error(redis.error_reply('RESTORING a backup is being restored, or its restore was interrupted'))
end

local function with_undo()
  local function set_of(words)
    local set = {}
    for word in string.gmatch(words, '%S+') do set[word] = true end
    return set
  end
  local READS = set_of([[EXISTS GET GETRANGE HEXISTS HGET HGETALL HKEYS HLEN HMGET HRANDFIELD HSCAN HSTRLEN HVALS LINDEX
    LLEN LRANGE MEMORY MGET PEXPIRETIME PTTL PUBLISH SCAN SCARD SISMEMBER SMEMBERS SMISMEMBER SRANDMEMBER SSCAN STRLEN TIME
    TYPE ZCARD ZCOUNT ZLEXCOUNT ZMSCORE ZRANGE ZRANGEBYLEX ZRANGEBYSCORE ZRANK ZREVRANGE ZREVRANGEBYLEX ZREVRANGEBYSCORE
    ZREVRANK ZSCAN ZSCORE]])
  local ZADD_OPTIONS = set_of('NX XX GT LT CH INCR')
  -- The type that a command changes by member, and the place and spacing of the members after its key.
  local BY_MEMBER = {
    HSET = {'hash', 1, 2}, HSETNX = {'hash', 1, 2}, HINCRBY = {'hash', 1, 2}, HINCRBYFLOAT = {'hash', 1, 2},
    HDEL = {'hash', 1, 1}, SADD = {'set', 1, 1}, SREM = {'set', 1, 1},
    ZADD = {'zset', 2, 2}, ZINCRBY = {'zset', 2, 2}, ZREM = {'zset', 1, 1},
  }
  local READ_MEMBER = {hash = 'HGET', zset = 'ZSCORE', set = 'SISMEMBER'}
  local raw, index, has_failed = call, key('undo'), false

  -- A Redis that is too full for this ends the backup, and not the script.
  local function save(...)
    local reply = has_failed or redis.pcall(...)
    if type(reply) == 'table' and reply.err then has_failed = raw('DEL', key('copying')) end
  end

  local function preserve(command, name, rest)
    -- Scripts also delete Celery's keys, which no backup has.
    if not string.find(name, '^sf:') or string.find(name, '^sf:undo') or name == key('copying') then return end
    local state, how = raw('HGET', index, name), BY_MEMBER[command]
    if state and string.find(state, ' whole') then return end
    if not how or (state or how[1]) ~= how[1] or raw('PTTL', name) >= 0 then
      save('COPY', name, key('undo', 'whole', name))
      return save('HSET', index, name, (state or '') .. ' whole')
    end
    local kind, first, step = unpack(how)
    while command == 'ZADD' and ZADD_OPTIONS[rest[first - 1]] do first = first + 1 end
    if not state then save('HSET', index, name, kind) end
    for i = first, #rest, step do
      local old = raw(READ_MEMBER[kind], name, rest[i])
      save('HSETNX', key('undo', 'members', name), rest[i], old and old ~= 0 and '+' .. old or '-')
    end
  end

  return function(command, name, ...)
    if not name then return raw(command) end
    if not READS[command] then
      preserve(command, name, {...})
      for _, other in ipairs((command == 'DEL' or command == 'UNLINK') and {...} or {}) do preserve(command, other) end
    end
    return raw(command, name, ...)
  end
end

local call = copying and string.find(copying, '^watch') and with_undo() or call
