-- What the end of a job does to its batch, and the end of a batch.

local function leave_parking(job) call('ZREM', key('parked', job.batch), job.id) end

-- Let the next parked job of a batch into its lane. Returns whether there was one, and room for it.
local function unpark(id)
  local next_job = batch_has_room(id) and call('ZRANGE', key('parked', id), 0, 0)[1]
  if not next_job then return false end
  local job = load_job(next_job)
  leave_parking(job)
  enter_lane(job)
  return true
end

-- A batch may hold too many jobs for one script, so `batches/advance` cancels them.
local function stop_batch(id, state, reason)
  if call('HSETNX', key('batch', id), 'stop', state) == 0 then return false end
  call('HSET', key('batch', id), 'reason', reason, 'swept', 0)
  call('SADD', key('untended_batches'), id)
  return true
end

local function leave_batch(job)
  local batch = key('batch', job.batch)
  local stop, max_errors = unpack(call('HMGET', batch, 'stop', 'max_errors'))
  if job.item then
    end_entry(job, job.state == 'errored' or (job.state == 'cancelled' and (stop or call('HGET', job.key, 'runs_again'))))
  end
  if (job.state == 'errored' or job.grader_errored) and call('HINCRBY', batch, 'errors', 1) == tonumber(max_errors) then
    stop_batch(job.batch, 'stopped', max_errors .. ' of its jobs errored')
    stop = true
  end
  if call('HINCRBY', batch, 'unfinished', -1) == 0 then call('ZADD', key('idle_batches'), now, job.batch) end
  if not job.let_in then return leave_parking(job) end
  call('HINCRBY', batch, 'inside', -1)
  if not stop then unpark(job.batch) end
end

local function remove_batch(id)
  local tenant, name = unpack(call('HMGET', key('batch', id), 'tenant', 'name'))
  if name then call('HDEL', key('batch_names', tenant), name) end
  call('DECRBY', key('batch_items'), call('HLEN', key('items', id)))
  call('UNLINK', key('batch', id), key('items', id), key('last_runs', id), key('members', id), key('names', id))
  refund(key('batch', id))
  call('ZREM', key('batches', tenant), id)
  call('ZREM', key('idle_batches'), id)
  call('SREM', key('untended_batches'), id)
end

-- Take an ended job out of Redis.
local function drop_job(job)
  call('ZREM', key('finished'), job.id)  -- first, since a full Redis runs a script only if its first write frees memory
  count_lane(job)  -- a worker of an earlier release may have ended it
  for attempt = 1, job.sandbox and 0 or tonumber(job.attempts) do call('DEL', key('tail', job.id, attempt)) end
  call('DEL', job.key)
  refund(job.key)
  call('ZREM', key(job.sandbox and 'sandboxes' or 'jobs', job.tenant), job.id)
  if job.batch and call('ZREM', key('members', job.batch), job.id) == 1 then
    -- Without a name it cannot be continued, so it leaves with its last job.
    local named = call('HEXISTS', key('batch', job.batch), 'name') == 1
    if not named and call('EXISTS', key('members', job.batch)) == 0 then remove_batch(job.batch) end
  end
end
