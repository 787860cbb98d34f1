-- A sandbox was used. One with no lifetime is kept for `keep_unused` from now, as far as its tenant's policy
-- lets a sandbox live. No use brings its end nearer.
local job = load_job(args.id)
if not job or job.finished or job.cancel then return end
local keep, created, expires = unpack(call('HMGET', job.key, 'keep_unused', 'created', 'expires'))
if not keep then return end
local most = cjson.decode(call('HGET', key('tenant', job.tenant), 'policy') or '{}').lifetime
local ends = math.min(now + keep, type(most) == 'number' and created + math.floor(most * 1000) or math.huge)
if ends > tonumber(expires) then
  call('HSET', job.key, 'expires', ends)
  call('ZADD', key('deadlines'), ends, job.id)
end
