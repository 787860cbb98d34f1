-- What a change tells others: the audit trail, waiting clients, workers, schedulers and the metrics.

-- In the script that makes a change, so that the trail misses none. `more` is JSON text with further fields.
local function audit(tenant, event)
  event.time = now
  call('RPUSH', key('audit', tenant), cjson.encode(event))
end

local function announce(topic) call('PUBLISH', key('events'), topic) end

local function request_renewal(worker) call('PUBLISH', key('nudges', worker), 'renew') end

-- Wakes one scheduler, however many servers there are.
local function wake_scheduler()
  if call('LLEN', key('wake')) == 0 then call('RPUSH', key('wake'), 1) end
end

-- Tells schedulers to read a worker, tenant or lane again. All marks of one script share a stamp.
local KEPT_MARKS = 10000
local stamp, is_marked = nil, {}
local function mark(what, name)
  local text = what .. ':' .. name
  if is_marked[text] then return end
  stamp, is_marked[text] = stamp or call('INCR', key('stamp')), true
  call('ZADD', key('marks'), stamp, text)
end

local function add_to_counter(name, by) call('HINCRBY', key('counts'), name, by) end
