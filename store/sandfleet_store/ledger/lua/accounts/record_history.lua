-- Add the jobs that have ended since the last call, and the backlog as it is now, to each tenant's history.
-- Returns whether more jobs are waiting to be added. It writes nothing while nothing changes.
local points = {}

-- A history is a ring: a point takes the place of the one that is a whole span older.
local function each_point(tenant, time, change)
  for _, span in ipairs(args.spans) do
    local name, index = key('history', tenant, span.step), math.floor(time / span.step)
    local slot = index % span.length
    local point = points[name .. ':' .. slot]
    if not point then
      point = {name = name, slot = slot, keep = span.step * span.length}
      point.counts = cjson.decode(call('HGET', name, slot) or '{"index": 0}')
      points[name .. ':' .. slot] = point
    end
    if point.counts.index < index then point.counts = {format = args.format, index = index} end
    if point.counts.index == index and change(point.counts) then point.changed = true end
  end
end

local function bin(name, milliseconds)
  return name .. '|' .. math.floor(math.log(math.max(milliseconds, 1)) / math.log(args.bin_ratio))
end

local function add_job(id)
  local tenant, state, sandbox, created, queued, claimed, finished, grades = unpack(
    call('HMGET', key('job', id), 'tenant', 'state', 'sandbox', 'created', 'queued', 'claimed', 'finished', 'grades'))
  if not tenant or sandbox or grades then return end
  local names = {state}
  if claimed and state ~= 'cancelled' then
    names = {state, bin('wait', claimed - queued), bin('total', finished - created)}
  end
  each_point(tenant, finished, function(counts)
    for _, name in ipairs(names) do counts[name] = (counts[name] or 0) + 1 end
    return true
  end)
end

-- The cursor is a millisecond, and how many of the jobs that ended in it have been added.
local function ended_before(time) return call('ZCOUNT', key('finished'), '-inf', time - 1) end
local cursor = hash(key('history_cursor'))
local time = cursor.time or 0
local first = math.min(ended_before(time) + (cursor.added or 0), ended_before(time + 1))
local ready = ended_before(now) - first  -- more may yet end in this millisecond, and sort before the others
if ready > 0 then
  local after = first + math.min(ready, args.most)
  local ended = call('ZRANGE', key('finished'), first, after - 1, 'WITHSCORES')
  for i = 1, #ended, 2 do add_job(ended[i]) end
  call('HSET', key('history_cursor'), 'time', ended[#ended], 'added', after - ended_before(ended[#ended]))
end

for _, tenant in ipairs(ready <= args.most and call('SMEMBERS', key('tenants')) or {}) do
  local levels = call('HMGET', key('tenant', tenant), 'queued', 'used_slots')
  for i, name in ipairs({'queued', 'running'}) do
    local level = tonumber(levels[i] or 0)
    if level > 0 then
      each_point(tenant, now, function(counts)
        if level <= (counts[name] or 0) then return false end
        counts[name] = level
        return true
      end)
    end
  end
end

for _, point in pairs(points) do
  if point.changed then
    call('HSET', point.name, point.slot, cjson.encode(point.counts))
    call('PEXPIRE', point.name, point.keep)
  end
end
return cjson.encode(ready > args.most)
