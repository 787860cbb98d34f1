-- A sandbox was used. One with no lifetime is kept for `keep_unused` from now, as far as its tenant's policy
-- lets a sandbox live. No use brings its end nearer.
local job = load_job(args.id)
if not job or job.finished or job.cancel then return end
local keep, expires = unpack(call('HMGET', job.key, 'keep_unused', 'expires'))
if not keep then return end
local ends = math.min(now + keep, latest_end(job))
if ends > tonumber(expires) then set_expiry(job, ends) end
