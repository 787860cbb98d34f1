-- What keeps a snapshot from being collected.

local function release_snapshot(id)
  if call('HINCRBY', key('snapshot', id), 'holds', -1) == 0 then
    call('ZADD', key('snapshot_expiry'), call('HGET', key('snapshot', id), 'expires'), id)
  end
end

-- A job holds a snapshot through a field: `source` is what it starts from, `resume` its suspension, and
-- `pending` one that its worker has just stored. A sandbox holds `initial` for a reset. A held snapshot outlives its expiry.
local function release_field(job, field)
  if not job[field] then return end
  release_snapshot(job[field])
  call('HDEL', job.key, field)
  job[field] = nil
end

-- It holds versions of its volumes through `mounted` and `staged`, which have their ids by name.
local function release_versions(job, field)
  local held = job.volumes and call('HGET', job.key, field)
  if not held then return end
  for _, id in pairs(cjson.decode(held)) do
    if id ~= '' then release_snapshot(id) end
  end
  call('HDEL', job.key, field)
end

local function hold_snapshot(job, field, id)
  call('HINCRBY', key('snapshot', id), 'holds', 1)
  count_snapshot(id)
  release_field(job, field)
  call('HSET', job.key, field, id)
  job[field] = id
end

local function postpone_expiry(id, time)
  local expires = math.max(now + time, tonumber(call('HGET', key('snapshot', id), 'expires')))
  call('HSET', key('snapshot', id), 'expires', expires)
  call('ZADD', key('snapshot_expiry'), expires, id)
end

local function keep_snapshot(id, time)
  postpone_expiry(id, time)
  call('HDEL', key('snapshot', id), 'hidden')
  count_snapshot(id)
end
