-- What a job waits for before it enters its lane: its parents, its delay, its group and its volumes.
-- `parents:ID` has the parents that it still waits for, and `dependants:ID` the jobs that wait for it.

-- Let it into its lane, unless it still waits for something.
local function admit(job)
  if not (job.waits or job.parent) then return enter_lane(job) end
  if job.state ~= 'queued' or job.not_before or (job.parent and not job.source) then return end
  if job.batch and call('HEXISTS', key('batch', job.batch), 'stop') == 1 then return end  -- it is about to be cancelled
  if call('EXISTS', key('parents', job.id)) == 1 then return end
  if job.group and not has_turn(job, group_line(job)) or not has_its_volumes(job) then return end
  call('HDEL', job.key, 'waits', 'parent')
  call('HSET', job.key, 'queued', now)
  if job.source then choose_lane(job) end
  enter_lane(job)
end

-- False if the snapshot is gone.
local function start_from(job, snapshot)
  if call('EXISTS', key('snapshot', snapshot)) == 0 then return false end
  hold_snapshot(job, 'source', snapshot)
  call('HSET', job.key, 'origin', snapshot)
  if job.sandbox then hold_snapshot(job, 'initial', snapshot) end
  return true
end

local function gone(snapshot) return 'snapshot ' .. snapshot .. ', which it starts from, is gone' end

local function wait_for(job, parent)
  call('SADD', key('parents', job.id), parent)
  call('SADD', key('dependants', parent), job.id)
end

-- A sandbox is for looking, so any ending will do.
local function when_of(job) return job.sandbox and 'always' or job.when or 'success' end

-- By the `after` of the job that it starts from.
local function imply_when(job, after)
  if after ~= 'freeze-on-failure' or job.when then return end
  job.when = 'failure'
  call('HSET', job.key, 'when', job.when)
end

-- Each of these fields keeps the first cause: `failed_parent`, `cancelled_parent`, and `unusable` for what it cannot start without.
local function note_cause(job, field, cause) call('HSETNX', job.key, field, cause) end

local function note_verdict(job, id, verdict)
  if verdict == 'rejected' then
    note_cause(job, 'unusable', 'the export of the artifacts of job ' .. id .. ', which it takes, was rejected')
  elseif not verdict then
    wait_for(job, 'export:' .. id)
  end
end

local function takes_artifacts(job, id) return job.sources and string.find(job.sources, id, 1, true) end

local function parent_text(job, id)
  local name = call('HGET', key('job', id), 'name')
  return 'job ' .. id .. (name and ' (' .. name .. ')' or '') .. (id == job.parent and ', which it starts from, ' or ', which it needs, ')
end

local function note_parent(job, id, ending)
  if string.find(id, '^export:') then return note_verdict(job, string.sub(id, 8), ending.verdict) end
  local function parent() return parent_text(job, id) end
  if id == job.parent then
    imply_when(job, ending.after)
    if not ending.snapshot then
      note_cause(job, 'unusable', parent() .. 'ended with nothing frozen')
    elseif not start_from(job, ending.snapshot) then
      note_cause(job, 'unusable', gone(ending.snapshot))
    end
  end
  local state = ending.state or 'succeeded'  -- 0.1.0 noted only the snapshot
  if state == 'cancelled' and not ending.counts_as_failed then
    note_cause(job, 'cancelled_parent', parent() .. 'was cancelled')
  elseif state ~= 'succeeded' then
    note_cause(job, 'failed_parent', parent() .. (state == 'cancelled' and 'could not run' or string.gsub(state, '_', ' ')))
  end
  if ending.export and takes_artifacts(job, id) then
    call('HSET', job.key, 'held_sources', (call('HGET', job.key, 'held_sources') or '') .. ' ' .. id)
  end
end

-- Once all its parents have ended, admit or cancel it. Only a cancel on request does not wait for the other parents.
local function follow_parents(job)
  local failed, cancelled, unusable, held = unpack(
    call('HMGET', job.key, 'failed_parent', 'cancelled_parent', 'unusable', 'held_sources'))
  local when, unmet = when_of(job), nil
  if call('EXISTS', key('parents', job.id)) == 1 and not (cancelled and when == 'success') then return end
  if when == 'success' then
    unmet = failed or cancelled
  elseif when == 'failure' and not failed then
    unmet = cancelled or parent_text(job, job.parent or call('HGET', job.key, 'first_parent')) .. 'succeeded'
  end
  if unmet then
    call('HSET', job.key, 'skipped', 1)
    cancel_job(job, unusable or unmet .. ', and `when` is ' .. when .. '; `when: always` starts it either way', failed)
  elseif unusable then
    cancel_job(job, unusable, failed or not cancelled)
  elseif held then  -- only a job that is to run waits for verdicts
    call('HDEL', job.key, 'held_sources')
    for id in string.gmatch(held, '%S+') do note_verdict(job, id, call('GET', key('export', id))) end
    follow_parents(job)
  else
    admit(job)
  end
end

-- Each of these does at most about `most` jobs' work, and returns how much it did.

local function cancel_superseded(most)
  local line = call('HRANDFIELD', key('superseding'))
  if not line then return 0 end
  local newer, before, after = string.match(call('HGET', key('superseding'), line), '(%S+) (%S+) (%S+)')
  local older = call('ZRANGEBYSCORE', line, '(' .. after, '(' .. before, 'LIMIT', 0, most)
  for _, id in ipairs(older) do
    local job = load_job(id)
    after = call('ZSCORE', line, id) or after
    if job and not (job.finished or job.cancel) then
      call('HSET', job.key, 'runs_again', 1)
      cancel_job(job, 'it was superseded by job ' .. newer)
    end
  end
  if #older < most then
    call('HDEL', key('superseding'), line)
  else
    call('HSET', key('superseding'), line, table.concat({newer, before, after}, ' '))
  end
  return #older + 1
end

local function release_dependants(most)
  local parent = call('HRANDFIELD', key('ended_parents'))
  if not parent then return 0 end
  local noted = call('HGET', key('ended_parents'), parent)
  local ending = string.sub(noted, 1, 1) == '{' and cjson.decode(noted) or ending_of(parent)
    or {snapshot = noted ~= '' and noted}  -- as 0.1.0 noted it
  local ids = call('SPOP', key('dependants', parent), most)
  for _, id in ipairs(ids) do
    local job = load_job(id)
    call('SREM', key('parents', id), parent)
    if job and not job.finished then
      note_parent(job, parent, ending)
      follow_parents(job)
    end
  end
  if #ids < most then call('HDEL', key('ended_parents'), parent) end
  return #ids + 1
end

local function admit_next_in_line(most)
  local ids = call('SPOP', key('next_in_line'), most)
  for _, id in ipairs(ids) do
    local job = load_job(id)
    if job and job.waits then admit(job) end
  end
  return #ids
end

-- Of a job that ended before all its parents had.
local function unlink_parents(most)
  local id = call('SRANDMEMBER', key('unlinking'))
  if not id then return 0 end
  local parents = call('SPOP', key('parents', id), 10 * most)
  for _, parent in ipairs(parents) do call('SREM', key('dependants', parent), id) end
  if #parents < 10 * most then call('SREM', key('unlinking'), id) end
  return math.floor(#parents / 10) + 1
end

-- Of a job that has ended.
local function release_sources()
  local sources = call('LPOP', key('read_sources'))
  if not sources then return 0 end
  sources = cjson.decode(sources)
  for _, id in ipairs(sources) do
    if call('HINCRBY', key('readers'), id, -1) <= 0 then call('HDEL', key('readers'), id) end
  end
  return math.floor(#sources / 10) + 1
end

-- `scripts.py` ends each script that can end a job with this. Returns true if it has left some for `jobs/advance`.
local function follow_up()
  local left = 200
  while pending.follow_ups and left > 0 do
    local done = 0
    for _, step in ipairs({cancel_superseded, release_dependants, admit_next_in_line, unlink_parents, release_sources}) do
      if done == 0 then done = step(left) end
    end
    pending.follow_ups, left = done > 0, left - done
  end
  return pending.follow_ups
end
