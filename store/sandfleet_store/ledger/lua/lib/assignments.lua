-- The resources that a job takes on its worker.

-- A worker that overcommits lets others have what a sandbox does not use. Its tenant still pays for all.
local function set_unused_memory(job, unused)
  local before = tonumber(job.unused_memory or 0)
  if unused == before then return end
  call('HINCRBY', key('worker', job.worker), 'used_memory', before - unused)
  if unused > 0 then call('HSET', job.key, 'unused_memory', unused) else call('HDEL', job.key, 'unused_memory') end
  job.unused_memory = unused
  if unused > before then wake_scheduler() end
end

local function use_resources(job, sign)
  set_unused_memory(job, 0)
  mark('worker', job.worker)
  mark('tenant', job.tenant)
  for _, resource in ipairs(RESOURCES) do
    call('HINCRBY', key('worker', job.worker), 'used_' .. resource, sign * job[resource])
    call('HINCRBY', key('tenant', job.tenant), 'used_' .. resource, sign * job[resource])
  end
end

-- Take a job off its worker, and give the room back.
local function unassign(job)
  if not job.roomless then use_resources(job, -1) end
  release_field(job, 'pending')
  release_versions(job, 'staged')
  call('ZREM', key('preemptible'), job.id)
  call('SREM', key('assigned', job.worker), job.id)
  call('ZREM', key('unclaimed'), job.id)
  call('HDEL', job.key, 'worker', 'lease', 'token', 'deliveries', 'roomless', 'preempt', 'live', 'discarded')
  wake_scheduler()
end

-- Return a job that its worker never claimed. That costs it no attempt.
local function take_back(job)
  call('HSET', job.key, 'avoid', job.worker)
  unassign(job)
  enter_lane(job)
end
