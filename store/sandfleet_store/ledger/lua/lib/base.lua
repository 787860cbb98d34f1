-- Every script begins with this file, and then those others of `lib/` that it uses (see `scripts.py`).
-- ARGV[1] is a JSON object of arguments, and each script returns JSON or nothing.
-- Times are milliseconds on Redis's clock, so that no two hosts have to agree on the time.
local args = cjson.decode(ARGV[1])
local call = redis.call
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local RESOURCES = {'slots', 'cpus', 'memory', 'disk'}

local function key(...) return 'sf:' .. table.concat({...}, ':') end

local function hash(name)
  local flat, fields = call('HGETALL', name), {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

local function due(name, most) return call('ZRANGEBYSCORE', key(name), '-inf', now, 'LIMIT', 0, most) end
