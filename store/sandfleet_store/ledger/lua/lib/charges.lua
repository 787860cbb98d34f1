-- The bytes that each tenant keeps in Redis and in the object store.
-- The hash `charges` has what each key or object was last counted as, and a tenant's counters are the sum of its
-- charges. So counting a thing again changes nothing, and one that was never counted gives nothing back.
local INDEX_BYTES = 512  -- a record's entries in indexes, and its charge
local ITEM_BYTES = 128  -- an item or a name of a batch, or the link between a job and a parent

local function add_bytes(tenant, counter, by)
  if by ~= 0 then call('HINCRBY', key('tenant', tenant), counter, by) end
end

-- The tenant, and its bytes in Redis and in the store.
local function charge_of(name)
  local tenant, ledger, stored = string.match(call('HGET', key('charges'), name) or '', '(%S+) (%S+) (%S+)')
  return tenant, tonumber(ledger or 0), tonumber(stored or 0)
end

local function add_charge(name, tenant, ledger, stored)
  add_bytes(tenant, 'ledger_bytes', ledger)
  add_bytes(tenant, 'stored_bytes', stored)
  -- Jobs leave Redis by themselves, so a tenant can wait for this part.
  if string.find(name, '^sf:job:job_') then add_bytes(tenant, 'passing_bytes', ledger) end
end

-- A name keeps its first tenant until it is refunded.
local function set_charge(name, tenant, ledger, stored)
  local payer, old_ledger, old_stored = charge_of(name)
  if payer and ledger == old_ledger and stored == old_stored then return end
  call('HSET', key('charges'), name, string.format('%s %d %d', payer or tenant, ledger, stored))
  add_charge(name, payer or tenant, ledger - old_ledger, stored - old_stored)
end

local function refund(name)
  local tenant, ledger, stored = charge_of(name)
  if not tenant then return end
  call('HDEL', key('charges'), name)
  add_charge(name, tenant, 0 - ledger, 0 - stored)
end

-- Delete a record. Its object, or its prefix of objects, stays charged until it is deleted from the store.
local function discard(name, object)
  local tenant, _, stored = charge_of(name)
  call('DEL', name)
  refund(name)
  call('ZADD', key('garbage'), now, object)
  if tenant then set_charge(object, tenant, 0, stored) end
end

local function memory_of(name) return call('MEMORY', 'USAGE', name, 'SAMPLES', 0) or 0 end

-- With its live logs, and the logs and artifacts of all its attempts.
local function count_job(job)
  local ledger, stored = INDEX_BYTES + memory_of(job.key), 0
  if job.waits and job.state ~= 'cancelled' then ledger = ledger + ITEM_BYTES * call('SCARD', key('parents', job.id)) end
  for attempt = 1, job.sandbox and 0 or tonumber(job.attempts) do
    local log, artifacts = unpack(call('HMGET', job.key, 'log:' .. attempt, 'artifacts:' .. attempt))
    ledger = ledger + memory_of(key('tail', job.id, attempt))
    stored = stored + (log and string.match(log, ' (%d+)') or 0) + (artifacts or 0)
  end
  set_charge(job.key, job.tenant, ledger, stored)
  if job.token and stored > 0 then meter_output(job, stored) end
end

-- Only its record and those of its parts, each about four times its name. The parts are in `snapshot_bytes`.
local function count_snapshot(id)
  local name = key('snapshot', id)
  local tenant = call('HGET', name, 'tenant')
  if tenant then set_charge(name, tenant, INDEX_BYTES + memory_of(name) + 4 * call('HSTRLEN', name, 'parts'), 0) end
end

local function count_batch(id)
  local name = key('batch', id)
  local entries = call('HLEN', key('items', id)) + call('HLEN', key('last_runs', id)) + 2 * call('HLEN', key('names', id))
  local ledger = INDEX_BYTES + memory_of(name) + ITEM_BYTES * entries
  set_charge(name, call('HGET', name, 'tenant'), ledger, 0)
end

local function count_upload(tenant, name)
  set_charge(name, tenant, INDEX_BYTES + memory_of(name), tonumber(call('HGET', name, 'size')))
end

-- A key that Redis expires by itself. `accounts/refund_expired` refunds it.
local function count_expiring(tenant, name)
  set_charge(name, tenant, INDEX_BYTES / 2 + memory_of(name), 0)
  call('ZADD', key('expiring'), call('PEXPIRETIME', name), name)
end

local function delete_expiring(name)
  call('DEL', name)
  call('ZREM', key('expiring'), name)
  refund(name)
end

-- The name of the part that has a cached step's layer, if the step is still there.
local function layer_of(step)
  local layer = cjson.decode(call('GET', step) or '{}')
  return layer.name or layer.sha256
end

-- Archived jobs are counted together, by the list in the store that names them, so that Redis keeps nothing of each.
local function add_to_archive(tenant, list, last, by)
  local lists, sizes = key('archives', tenant), key('archive_bytes', tenant)
  local before = tonumber(call('HGET', sizes, list) or 0)
  local after = math.max(before + by, 0)
  if after == 0 then
    call('HDEL', sizes, list)
    call('ZREM', lists, list)
  else
    call('HSET', sizes, list, after)
    call('ZADD', lists, 'NX', last, list)
  end
  add_bytes(tenant, 'stored_bytes', after - before)
end
