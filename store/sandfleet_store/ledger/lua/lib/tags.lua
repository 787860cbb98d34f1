-- A template's tags, each stored as its version and the time at which it was given to that.
local function count_tags(tenant, name)
  local tags = key('tags', tenant, name)
  if call('EXISTS', tags) == 1 then set_charge(tags, tenant, memory_of(tags), 0) else refund(tags) end
end

local function tagged_version(tenant, name, tag)
  local stored = call('HGET', key('tags', tenant, name), tag)
  return stored and string.match(stored, '%d+')
end

local function set_tag(tenant, name, tag, version, actor)
  if tagged_version(tenant, name, tag) == tostring(version) then return end
  call('HSET', key('tags', tenant, name), tag, string.format('%d %d', version, now))
  count_tags(tenant, name)
  audit(tenant, {event = 'template.tagged', subject = name, tag = tag, version = tonumber(version), actor = actor})
end
