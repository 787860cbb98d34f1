-- Whether a lease or a tether is still in force.

-- For a lease or a tether of length `period` that was last renewed at `since` and is due. Nobody can renew while Redis
-- is away, and `expire` cannot tell that from a stall of all servers. So the first gap in its pulse gives a whole period
-- again, and a later one only stops the clock, or servers that stall now and then would never end anything.
local function deadline_after_outages(since, period)
  local ends = since + period
  local gaps = call('ZRANGEBYSCORE', key('gaps'), string.format('(%d', since), '+inf', 'WITHSCORES')
  for i = 1, #gaps, 2 do
    local began, ended = tonumber(gaps[i]), tonumber(gaps[i + 1])
    if i == 1 then
      ends = ended + period
    elseif began < ends then  -- a little of it counts, so that time passes even if each pulse follows a gap
      ends = ends + math.max(ended - began - math.min(period / 20, 1000), 0)
    end
  end
  return math.min(ends, (call('HGET', key('pulse'), 'back') or 0) + period)
end

local function takes_jobs(worker)
  return worker.lease and worker.consuming == '1' and not worker.draining
    and tonumber(worker.seen) + worker.lease_time > now and tonumber(worker.quarantined or 0) <= now
end
