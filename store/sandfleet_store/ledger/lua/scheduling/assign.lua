-- Bind jobs to workers, in order. Another server may have got there first, so each choice is checked again,
-- and the first one that no longer holds ends the list. Returns the attempt number of each job bound,
-- and 0 for one that is blocked.
local function still_holds(job, worker)
  if not job or not call('ZSCORE', key('lane', job.lane), job.id) or not takes_jobs(worker) then return false end
  local compat = cjson.decode(job.lane)[7]
  if compat ~= '' and compat ~= worker.compat then return false end
  local tenant = key('tenant', job.tenant)
  local rules = cjson.decode(call('HGET', tenant, 'rules'))
  for _, resource in ipairs(RESOURCES) do
    local used, quota = 'used_' .. resource, rules['max_' .. resource]
    if (worker[used] or 0) + job[resource] > tonumber(worker[resource]) then return false end
    if type(quota) == 'number' and (call('HGET', tenant, used) or 0) + job[resource] > quota then return false end
  end
  return true
end

-- Jobs that were queued below the quota would go on filling the store. Work that has begun goes on, so that
-- a full store never keeps anybody from the files of a sandbox.
local function is_new(job)
  if not job.sandbox then return not (job.resume or job.grades) end
  return job.attempts == '0' and call('HEXISTS', job.key, 'woken_from') == 0  -- a fork's child may be born frozen
end

-- With the next ones in its lane, or placement would choose each of them in turn.
local function block(job)
  for _, id in ipairs({job.id, unpack(call('ZRANGE', key('lane', job.lane), 0, 99))}) do
    local each = load_job(id)
    if is_new(each) and call('ZSCORE', key('lane', each.lane), id) then
      leave_lane(each)
      call('ZADD', key('blocked', each.tenant), queue_rank(each), id)
      call('SADD', key('blocked_tenants'), each.tenant)
      call('HSET', each.key, 'blocked', 1)
    end
  end
end

local function bind(job, worker, choice)
  leave_lane(job)
  job.worker = choice.worker
  use_resources(job, 1)
  call('HSET', job.key, 'worker', job.worker, 'lease', worker.lease, 'deliveries', 1)
  call('SADD', key('assigned', job.worker), job.id)
  call('ZADD', key('unclaimed'), now + args.claim_within, job.id)
  call('HSET', key('tenant', job.tenant), 'turn', choice.turn)
  call('SET', key('turn'), choice.floor)
end

local attempts = {}
for i, choice in ipairs(args.choices) do
  local job, worker = load_job(choice.job), hash(key('worker', choice.worker))
  if job and is_new(job) and store_is_full(job.tenant) then
    if call('ZSCORE', key('lane', job.lane), job.id) then block(job) end
    attempts[i] = 0
  elseif still_holds(job, worker) then
    bind(job, worker, choice)
    attempts[i] = next_attempt(job)
  else
    break
  end
end
return cjson.encode(attempts)
