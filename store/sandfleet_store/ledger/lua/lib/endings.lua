-- Final states, and what they mean for the jobs that start from an ended one.

-- What the jobs that start from an ended one need to know of it.
local function ending_of(id)
  local state, snapshot, after = unpack(call('HMGET', key('job', id), 'state', 'snapshot', 'after'))
  if not state then return nil end
  after = after or cjson.decode(call('HGET', key('job', id), 'spec')).after  -- as 0.1.0 stored it
  return {state = state, snapshot = snapshot or nil, after = after}
end

-- The one way into a final state.
local function finish(job, state, reason)
  set_state(job, state)
  call('HSET', job.key, 'finished', now, 'reason', reason or '')
  count_job(job)
  call('ZADD', key('finished'), now, job.id)
  for sha256 in pairs(cjson.decode(call('HGET', job.key, 'uploads'))) do
    call('HINCRBY', key('upload', job.tenant, sha256), 'users', -1)
    call('ZADD', key('uploads'), now, job.tenant .. ':' .. sha256)
  end
  if job.webhook then call('ZADD', key('webhooks'), now, job.tenant .. ':' .. job.id) end
  for _, id in pairs(versions_of(job)) do release_snapshot(id) end
  release_field(job, 'source')
  release_field(job, 'resume')
  call('ZREM', key('deadlines'), job.id)
  if job.parent then call('SREM', key('dependants', job.parent), job.id) end
  if call('EXISTS', key('dependants', job.id)) == 1 then
    call('HSET', key('ended_parents'), job.id, cjson.encode(ending_of(job.id)))
  end
  if job.batch then leave_batch(job) end
  if not job.sandbox then add_to_counter('jobs|' .. state, 1) end
  audit(job.tenant, {event = kind_of(job) .. '.ended', subject = job.id, state = state})
  announce('end:' .. job.id)
end

-- End a job that is not running. A running one is marked, and its worker ends it with its logs.
local function cancel_job(job, reason)
  if job.token then
    call('HSET', job.key, 'cancel', reason)
    return request_renewal(job.worker)
  end
  if job.worker then unassign(job) end
  leave_lane(job)
  call('ZREM', key('backoff'), job.id)
  finish(job, 'cancelled', reason)
  wake_scheduler()  -- room may have been held for it
end

-- Queue a job to start from a snapshot, or cancel it if that is gone.
local function start_from(job, snapshot)
  if call('EXISTS', key('snapshot', snapshot)) == 0 then
    return finish(job, 'cancelled', 'snapshot ' .. snapshot .. ', which it starts from, is gone')
  end
  hold_snapshot(job, 'source', snapshot)
  call('HDEL', job.key, 'parent')
  call('HSET', job.key, 'queued', now, 'origin', snapshot)
  choose_lane(job)
  enter_lane(job)
end

-- Queue a job whose parent has ended, or cancel it. A sandbox is for looking, so any ending will do.
local function follow_parent(job, ending)
  local when = job.sandbox and 'always' or call('HGET', job.key, 'when')
    or (ending.after == 'freeze-on-failure' and 'failure' or 'success')
  local parent = 'job ' .. job.parent .. ', which it starts from, '
  if not ending.snapshot then
    finish(job, 'cancelled', parent .. 'ended with nothing frozen')
  elseif ending.state and when ~= 'always' and (when == 'success') ~= (ending.state == 'succeeded') then
    finish(job, 'cancelled', parent .. string.gsub(ending.state, '_', ' ') .. ', and `when` is ' .. when
      .. '; `when: always` starts it either way')
  else
    start_from(job, ending.snapshot)
  end
end
