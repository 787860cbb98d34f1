-- Final states. What one means for other jobs is only noted here, and `waiting.lua` follows it up.
local pending = {follow_ups = false}

-- What the jobs that wait for an ended one need to know of it. Nil if it is unfinished, or not in the ledger.
local function ending_of(id)
  local name = key('job', id)
  local finished, state, snapshot, after, failed, export = unpack(
    call('HMGET', name, 'finished', 'state', 'snapshot', 'after', 'counts_as_failed', 'export'))
  if not finished then return nil end
  after = after or cjson.decode(call('HGET', name, 'spec')).after  -- as 0.1.0 stored it
  return {
    state = state, snapshot = snapshot or nil, after = after, counts_as_failed = failed or nil,
    export = export and call('HEXISTS', name, 'result') == 1 or nil,
  }
end

-- `id` is a job, or `export:` and a job for the verdict on its artifacts.
local function tell_dependants(id, read_ending)
  if call('EXISTS', key('dependants', id)) == 0 then return end
  call('HSET', key('ended_parents'), id, cjson.encode(read_ending(id)))
  pending.follow_ups = true
end

local function stop_waiting(job)
  if job.parent then call('SREM', key('dependants', job.parent), job.id) end
  if job.waits and call('EXISTS', key('parents', job.id)) == 1 then
    call('SADD', key('unlinking'), job.id)
    pending.follow_ups = true
  end
  if job.start_by then call('ZREM', key('start_by'), job.id) end
  if leave_lines(job) then pending.follow_ups = true end
end

-- Its uploads, and the jobs whose artifacts it takes.
local function release_inputs(job)
  for sha256 in pairs(cjson.decode(call('HGET', job.key, 'uploads'))) do
    call('HINCRBY', key('upload', job.tenant, sha256), 'users', -1)
    call('ZADD', key('uploads'), now, job.tenant .. ':' .. sha256)
  end
  if job.sources then
    call('RPUSH', key('read_sources'), job.sources)
    pending.follow_ups = true
  end
end

-- A sandbox ends, and its volumes lack what it last wrote. Its snapshot may be the only copy of that.
local function with_unsaved_volumes(job, reason)
  local cause = job.sandbox and job.volumes and call('HGET', job.key, 'unsaved')
  if not cause then return reason end
  local kept = ''
  if job.source and call('HGET', key('snapshot', job.source), 'source') == job.id then
    keep_snapshot(job.source, job.keep)
    kept = ', and its last snapshot ' .. job.source .. ' is kept'
  end
  return reason .. '; what it last wrote to its volumes was not saved' .. (cause == '' and '' or ' (' .. cause .. ')') .. kept
end

local finish
local cancel_job

-- A job and its grader end together. Once the job's command has ended, `ending` has its state, and it waits for the grader.
local function end_other_half(job)
  local other = load_job(job.grader or job.grades)
  if not other or other.finished then return end
  if job.grader then return other.cancel or cancel_job(other, 'the job that it grades is ' .. job.state) end
  local reason, ended, result = unpack(call('HMGET', job.key, 'reason', 'ended:' .. job.attempts, 'result'))
  ended = cjson.decode(ended or '{}')
  call('HSET', other.key, 'grade_result', result or '{}', 'score', call('HGET', job.key, 'score') or 'null', 'grade', cjson.encode({
    state = job.state, reason = reason ~= '' and reason or nil, attempts = tonumber(job.attempts),
    exit_code = ended.outcome == job.state and ended.exit_code or nil,
  }))
  local ending, why = unpack(call('HMGET', other.key, 'ending', 'reason'))
  other.grader_errored = job.state == 'errored'
  if ending then finish(other, ending, why or nil) end
end

-- The one way into a final state. `counts_as_failed` is for a job that is cancelled though nobody asked for that.
function finish(job, state, reason, counts_as_failed)
  set_state(job, state)
  job.finished = now
  call('HSET', job.key, 'finished', now, 'reason', with_unsaved_volumes(job, reason or ''))
  if counts_as_failed then call('HSET', job.key, 'counts_as_failed', 1) end
  call('ZADD', key('finished'), now, job.id)
  release_inputs(job)
  if job.webhook and not job.sandbox then call('ZADD', key('webhooks'), now, job.tenant .. ':' .. job.id) end
  local keyed = job.sandbox and call('HGET', job.key, 'keyed')
  if keyed then delete_expiring(key('once', job.tenant, keyed)) end
  for id in string.gmatch(job.sandbox and call('HGET', job.key, 'access_keys') or '', '%S+') do
    forget_access(job.tenant, job.id .. ' ' .. id)
  end
  for _, id in pairs(versions_of(job)) do release_snapshot(id) end
  release_field(job, 'source')
  release_field(job, 'resume')
  release_field(job, 'initial')
  release_versions(job, 'mounted')
  call('ZREM', key('deadlines'), job.id)
  stop_waiting(job)
  count_job(job)
  tell_dependants(job.id, ending_of)
  if job.batch then leave_batch(job) end
  if not (job.sandbox or job.grades) then add_to_counter('jobs|' .. state, 1) end
  audit(job.tenant, {event = kind_of(job) .. '.ended', subject = job.id, state = state})
  announce('end:' .. job.id)
  if job.grader or job.grades then end_other_half(job) end
end

-- End a job that is not running. A running one is marked, and its worker ends it with its logs.
function cancel_job(job, reason, counts_as_failed)
  if job.token then
    call('HSET', job.key, 'cancel', reason)
    return request_renewal(job.worker)
  end
  if job.worker then unassign(job) end
  leave_lane(job)
  call('ZREM', key('backoff'), job.id)
  finish(job, 'cancelled', reason, counts_as_failed)
  wake_scheduler()  -- room may have been held for it
end
