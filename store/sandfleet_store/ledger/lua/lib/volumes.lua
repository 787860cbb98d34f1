-- Volumes. A version is a hidden record like a snapshot's, which the volume and each attempt that mounts it hold.
local MOST_CACHES = 1000  -- of a tenant

local function volume_key(tenant, name) return key('volume', tenant, name) end

-- Each has `name` and `mode`, and a cache may have `fallback` and `save`.
local function mounts_of(job) return cjson.decode(job.volumes or '[]') end

local function count_volume(tenant, name)
  set_charge(volume_key(tenant, name), tenant, INDEX_BYTES + memory_of(volume_key(tenant, name)), 0)
end

local function remove_volume(tenant, name)
  local record = volume_key(tenant, name)
  call('ZREM', key('volumes', tenant), tenant .. ':' .. name)  -- first, as a full Redis takes only writes that free
  local version = call('HGET', record, 'version')
  if version then release_snapshot(version) end
  count_volume_size(record, nil)
  call('DEL', record)
  call('ZREM', key('caches', tenant), name)
  refund(record)
end

local function evict_cache(tenant, name)
  remove_volume(tenant, name)
  audit(tenant, {event = 'volume.evicted', subject = name})
end

local function make_volume(tenant, name, is_cache)
  local record, caches = volume_key(tenant, name), key('caches', tenant)
  if call('EXISTS', record) == 1 then return end
  call('HSET', record, 'format', 1, 'name', name, 'created', now, 'used', now, 'number', 0)
  count_volume_size(record, 0)
  call('ZADD', key('volumes', tenant), call('INCR', key('seq')), tenant .. ':' .. name)
  if is_cache then
    if call('ZCARD', caches) >= MOST_CACHES then evict_cache(tenant, call('ZRANGE', caches, 0, 0)[1]) end
    call('ZADD', caches, now, name)
  end
  count_volume(tenant, name)
end

local function is_cache(tenant, name) return call('ZSCORE', key('caches', tenant), name) ~= false end

local function touch_volume(tenant, name)
  call('HSET', volume_key(tenant, name), 'used', now)
  call('ZADD', key('caches', tenant), 'XX', now, name)
end

local function newest_cache(tenant, prefix)
  local best, best_time = nil, 0
  for _, name in ipairs(call('ZRANGE', key('caches', tenant), 0, -1)) do
    local saved = string.sub(name, 1, #prefix) == prefix and tonumber(call('HGET', volume_key(tenant, name), 'saved'))
    if saved and saved >= best_time then best, best_time = name, saved end
  end
  return best
end

-- Hold the present version of each of its volumes, as `mounted`: by name, the version, or '' for an empty volume.
local function mount_volumes(job)
  release_versions(job, 'mounted')
  local mounted = {}
  for _, mount in ipairs(mounts_of(job)) do
    local name = mount.name
    if mount.mode == 'exclusive' then  -- it may have been removed, or made a cache, while the job waited
      make_volume(job.tenant, name)
      call('ZREM', key('caches', job.tenant), name)
    elseif mount.fallback and call('EXISTS', volume_key(job.tenant, name)) == 0 then
      name = newest_cache(job.tenant, mount.fallback) or name
    end
    if call('EXISTS', volume_key(job.tenant, name)) == 1 then
      touch_volume(job.tenant, name)
      local version = call('HGET', volume_key(job.tenant, name), 'version')
      if version then call('HINCRBY', key('snapshot', version), 'holds', 1) end
      mounted[mount.name] = version or ''
    end
  end
  call('HSET', job.key, 'mounted', cjson.encode(mounted))
end

-- Make the versions that its attempt has staged the present ones. Returns whether they have all of a sandbox's changes.
local function save_volumes(job, with_caches)
  local staged = job.volumes and call('HGET', job.key, 'staged')
  if not staged then return false end
  staged = cjson.decode(staged)
  for _, mount in ipairs(mounts_of(job)) do
    local name, version, as_cache = mount.name, staged[mount.name], mount.mode == 'cache'
    if version and (with_caches or not as_cache) then
      make_volume(job.tenant, name, as_cache)
      local record = volume_key(job.tenant, name)
      local old = call('HGET', record, 'version')
      if is_cache(job.tenant, name) == as_cache and old ~= version then
        call('HINCRBY', key('snapshot', version), 'holds', 1)
        if old then release_snapshot(old) end
        call('HSET', record, 'version', version, 'saved', now, 'saved_by', job.id)
        count_volume_size(record, cjson.decode(call('HGET', key('snapshot', version), 'document')).size or 0)
        add_to_counter('volume_saves|' .. mount.mode, 1)
        touch_volume(job.tenant, name)
        count_volume(job.tenant, name)
        audit(job.tenant, {event = 'volume.saved', subject = name, job = job.id, version = call('HINCRBY', record, 'number', 1)})
      end
    end
  end
  return call('HGET', job.key, 'unsaved') == ''
end
