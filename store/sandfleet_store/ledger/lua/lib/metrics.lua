-- What the fleet's metrics say of sandboxes and volumes, kept as they change so that a scrape reads no record.
local SANDBOX_STATES = {'held', 'queued', 'running', 'frozen', 'lost'}

-- In sets and not in counters, so that one which an earlier release has stored or changed can be counted at any time.
local function count_sandbox(job)
  for _, state in ipairs(SANDBOX_STATES) do
    call(state == job.state and 'SADD' or 'SREM', key('sandboxes_in', state), job.id)
  end
end

-- The time since a sandbox was queued, in the form of `histograms.py`.
local function observe_start(job, start, bounds)
  local name = (call('HEXISTS', job.key, 'woken_from') == 1 and 'sandbox_wake|' or 'sandbox_create|') .. start
  local took, bucket = math.max(now - job.queued, 0), 0
  while bucket < #bounds and bounds[bucket + 1] * 1000 < took do bucket = bucket + 1 end
  add_to_counter(name .. '|' .. bucket, 1)
  add_to_counter(name .. '|sum', took)
end

-- `size` is that of the volume's files, or nil as it is removed.
local function count_volume_size(record, size)
  local before = tonumber(call('HGET', record, 'counted_size'))
  add_to_counter('volumes', (size and 1 or 0) - (before and 1 or 0))
  add_to_counter('volume_bytes', string.format('%d', (size or 0) - (before or 0)))
  if size then call('HSET', record, 'counted_size', string.format('%d', size)) end
end
