-- Extend a lease, take the worker's report, and tell it what it owns. Null means that the lease is lost.
local name = key('worker', args.name)
local worker = hash(name)
if worker.lease ~= args.lease then return end
call('HSET', name, 'seen', now, 'consuming', args.consuming and 1 or 0, 'stock', args.stock)
call('ZADD', key('leases'), now + worker.lease_time, args.name)
mark('worker', args.name)
if args.draining then call('HSET', name, 'draining', 1, 'stopping', 1) end
local renewed = hash(name)
if takes_jobs(renewed) and not takes_jobs(worker) then wake_scheduler() end

local attempts, resets = {}, {}
for _, id in ipairs(call('SMEMBERS', key('assigned', args.name))) do
  local job = load_job(id)
  if job.token then
    if not job.roomless then set_unused_memory(job, math.min(args.unused[job.token] or 0, tonumber(job.memory))) end
    local preempt, changes = unpack(call('HMGET', job.key, 'preempt', 'changes'))
    attempts[job.token] = {job = id, cancel = job.cancel ~= nil, preempt = (preempt or job.paused or false) ~= false,
                           changes = tonumber(changes or 0)}
  else
    local discarded = call('HGET', job.key, 'discarded')
    if discarded then resets[#resets + 1] = {job = id, attempt = next_attempt(job), discarded = discarded} end
    if renewed.draining then take_back(job) end
  end
end
return cjson.encode({attempts = attempts, resets = resets, draining = renewed.draining ~= nil})
