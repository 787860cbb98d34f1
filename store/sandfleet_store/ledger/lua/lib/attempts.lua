-- The end of an attempt, which leads to another or to a final state.

local LONGEST_BACKOFF = 60000
local function run_again(job, counter, reason)
  local times = call('HINCRBY', job.key, counter, 1)
  local at = now + math.min(job.backoff * 2 ^ (times - 1), math.max(LONGEST_BACKOFF, tonumber(job.backoff)))
  set_state(job, 'queued')
  choose_lane(job)
  call('HSET', job.key, 'not_before', at, 'queued', at, 'reason', reason or '')
  call('ZADD', key('backoff'), at, job.id)
  announce('log:' .. job.id)
end

-- A sandbox has left its worker without freezing. One that never came to life has lost nothing.
local function end_sandbox_run(job, outcome, reason)
  if job.cancel and outcome == 'cancelled' and save_volumes(job) then call('HDEL', job.key, 'unsaved') end
  unassign(job)
  if outcome == 'fault' then add_to_counter('faults', 1) end
  if job.cancel then
    if job.live and outcome == 'fault' then call('HSET', job.key, 'awaited', now) end  -- its disk may yet turn up
    return finish(job, 'cancelled', job.cancel)
  end
  if not job.live and outcome == 'fault' and tonumber(job.faults) < tonumber(job.max_faults) then
    call('HSET', job.key, 'avoid', job.worker)
    return run_again(job, 'faults', reason)
  end
  local listed = job.source and call('HEXISTS', key('snapshot', job.source), 'hidden') == 0
  local was_rescued = listed and call('HEXISTS', key('snapshot', job.source), 'disk_only') == 1
  -- Not past `max_stored`, or each freeze and crash in a loop would leave one more.
  if job.live and listed and not (was_rescued or store_is_full(job.tenant)) then
    keep_snapshot(job.source, job.keep)
  end
  if job.live then call('HSET', job.key, 'awaited', now, 'lost_cause', reason or '') end  -- see sandboxes/rescue
  if job.live then add_to_counter('sandbox_losses|' .. (outcome == 'fault' and 'fleet' or 'guest'), 1) end
  set_state(job, not job.live and call('HGET', job.key, 'woken_from') or 'lost')
  call('HSET', job.key, 'reason', reason or '')
  announce('log:' .. job.id)
end

local function note_ending(job, worker, outcome, reason, exit_code)
  call('HSET', job.key, 'ended:' .. job.attempts, cjson.encode({
    attempt = tonumber(job.attempts), worker = worker, outcome = outcome, reason = reason, exit_code = exit_code,
  }))
end

local function after_fault(job, reason)
  add_to_counter('faults', 1)
  if job.cancel then return finish(job, 'cancelled', 'cancelled on request') end
  if tonumber(job.faults) < tonumber(job.max_faults) then return run_again(job, 'faults', reason) end
  finish(job, 'errored', reason)
end

-- A suspended job whose VM never ran on has lost nothing, so its attempt goes on at the next try.
local RESUME_TRIES = 5
local function suspend_again(job, reason)
  local log, tail = 'log:' .. job.attempts, key('tail', job.id, job.attempts)
  local token, stored = string.match(call('HGET', job.key, log), '(%S+) (%S+)')
  -- The tail is the last stored segment, which the worker had opened again.
  call('HSET', job.key, log, token .. ' ' .. (stored + call('STRLEN', tail)), 'avoid', job.worker)
  call('DEL', tail)
  unassign(job)
  add_to_counter('faults', 1)
  run_again(job, 'failed_resumes', reason)
  set_state(job, 'suspended')
end

local function asks_for_its_vm(job, outcome)
  local after = call('HGET', job.key, 'after')
  return not job.grader or after == 'freeze' or after == 'freeze-on-failure' and outcome ~= 'succeeded'
end

-- Its command has ended for good. It takes no room now, and stays `running` until its grader has ended too.
local function start_grading(job, outcome, reason, snapshot)
  local grader = load_job(job.grader)
  if job.cancel then return finish(job, 'cancelled', job.cancel) end
  if not grader or grader.finished then return finish(job, outcome, reason) end
  call('HSET', job.key, 'ending', outcome, 'reason', reason or '')
  count_job(job)
  if grader.parent and not (snapshot and start_from(grader, snapshot)) then
    return cancel_job(grader, 'it sees the VM of the job, which was not kept')
  end
  call('DEL', key('parents', grader.id))
  admit(grader)
  announce('log:' .. job.id)
end

-- End the current attempt. `outcome` is a final state, or 'fault' where the fleet failed.
local function end_attempt(job, outcome, reason, exit_code)
  if outcome == 'fault' and job.resume and not (job.live or job.cancel)
      and (call('HGET', job.key, 'failed_resumes') or 0) + 1 < RESUME_TRIES then
    return suspend_again(job, reason)
  end
  audit(job.tenant, {event = 'attempt.ended', subject = job.id, attempt = tonumber(job.attempts),
                     outcome = outcome, exit_code = exit_code})
  if job.sandbox then return end_sandbox_run(job, outcome, reason) end
  release_field(job, 'resume')  -- a suspension resumes only once
  call('HDEL', job.key, 'failed_resumes')
  local snapshot = outcome ~= 'fault' and outcome ~= 'cancelled' and job.pending
  if snapshot and asks_for_its_vm(job, outcome) then
    keep_snapshot(snapshot, job.keep)
    call('HSET', job.key, 'snapshot', snapshot)
  end
  note_ending(job, job.worker, outcome, reason, exit_code)
  local retries = outcome == 'failed' and exit_code and not job.cancel and tonumber(job.retried) < tonumber(job.retries)
  if outcome ~= 'fault' and outcome ~= 'cancelled' and not retries then save_volumes(job, outcome == 'succeeded') end
  unassign(job)
  if outcome == 'fault' then
    call('HSET', job.key, 'avoid', job.worker)
    return after_fault(job, reason)
  end
  if retries then return run_again(job, 'retried', reason or ('exit code ' .. exit_code)) end
  if job.grader and outcome ~= 'cancelled' and outcome ~= 'errored' then return start_grading(job, outcome, reason, snapshot) end
  finish(job, outcome, reason, outcome == 'cancelled' and not job.cancel)
end

-- End a worker's lease, and with it all that the worker holds.
local function end_lease(name, reason)
  for _, id in ipairs(call('SMEMBERS', key('assigned', name))) do
    local job = load_job(id)
    if job.token then end_attempt(job, 'fault', reason) else take_back(job) end
  end
  call('HDEL', key('worker', name), 'lease', 'sketch_id')
  call('DEL', key('sketch', name))
  mark('worker', name)
  call('ZREM', key('leases'), name)
  call('ZADD', key('offline'), now, name)
end
