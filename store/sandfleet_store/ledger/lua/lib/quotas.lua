-- Whether a tenant may keep more bytes in the object store, or in Redis.

-- In bytes. The defaults are those of `TenantRules`, and the embedded fleet's owner has none.
local MIB = 1048576
local DEFAULT_QUOTAS = {max_stored = MIB, max_ledger = 2048}
local function quota_of(tenant, rule)
  local rules, owner = unpack(call('HMGET', key('tenant', tenant), 'rules', 'owner'))
  local mib = cjson.decode(rules)[rule]
  if mib == nil and not owner then mib = DEFAULT_QUOTAS[rule] end
  return type(mib) == 'number' and mib * MIB or math.huge
end

local function stored_by(tenant)
  local counters = call('HMGET', key('tenant', tenant), 'stored_bytes', 'snapshot_bytes', 'audit_bytes')
  return (counters[1] or 0) + (counters[2] or 0) + (counters[3] or 0)
end

-- All its bytes in Redis, and those of them that leave with time. What is in one key is measured, not counted.
local function ledger_of(tenant)
  local counted, passing = unpack(call('HMGET', key('tenant', tenant), 'ledger_bytes', 'passing_bytes'))
  local unstored = memory_of(key('audit', tenant)) + usage_backlog(tenant)
  return (counted or 0) + memory_of(key('secrets', tenant)) + unstored, (passing or 0) + unstored
end

local function store_is_full(tenant) return stored_by(tenant) >= quota_of(tenant, 'max_stored') end

-- The refusal of that many more bytes, or nil.
local function stored_refusal(tenant, more)
  local used, quota = stored_by(tenant), quota_of(tenant, 'max_stored')
  if used + math.max(more, 1) > quota then return {refused = 'max_stored', used = used, quota = quota, more = more} end
end

-- Retention archives a tenant's ended jobs down to half of its quota, so waiting helps with no more than that.
local function ledger_refusal(tenant, more)
  local quota = quota_of(tenant, 'max_ledger')
  if quota == math.huge then return nil end
  local used, passing = ledger_of(tenant)
  if used + more <= quota then return nil end
  return {refused = 'max_ledger', used = used, quota = quota, more = more,
          passes = more <= quota / 2 and used - passing + more <= quota}
end

-- For a small record that is no job. Clients do not wait for these, so one is refused only if no wait would help.
local function small_record_refusal(tenant)
  local refusal = ledger_refusal(tenant, INDEX_BYTES)
  return refusal and not refusal.passes and refusal
end
