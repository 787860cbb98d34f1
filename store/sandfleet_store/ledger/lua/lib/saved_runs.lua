-- The runs of a sandbox whose disks are no longer needed. A worker that dies before it has removed such a run's
-- disk offers it when it is back, perhaps many runs later. So the last one of each recent worker is remembered.

local function saved_runs(job) return cjson.decode(call('HGET', job.key, 'saved_runs') or '[]') end

local function mark_run_saved(job, worker, token)
  local MOST_WORKERS = 16
  local runs = {{worker, token}}
  for _, run in ipairs(saved_runs(job)) do
    if run[1] ~= worker and #runs < MOST_WORKERS then table.insert(runs, run) end
  end
  call('HSET', job.key, 'saved_runs', cjson.encode(runs))
end

local function is_run_saved(job, token)
  for _, run in ipairs(saved_runs(job)) do
    if run[2] == token then return true end
  end
  return false
end
