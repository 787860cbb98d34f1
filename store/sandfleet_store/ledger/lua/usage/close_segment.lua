-- Return the id of a tenant's oldest segment that is full or whose day is over, and that day's entry. It takes no more rows.
local SETTLE = 600000  -- for the reports that span midnight
local open = key('usage_open', args.tenant)
for _, id in ipairs(call('LRANGE', key('usage_segments', args.tenant), 0, 9)) do
  local day = string.match(id, '%d+')
  local is_open = string.match(call('HGET', open, day) or '', '%S+') == id
  if not is_open or (day + 1) * DAY + SETTLE <= now then
    if is_open then call('HDEL', open, day) end
    return cjson.encode({id = id, day = call('HGET', key('usage_days', args.tenant), day) or ''})
  end
end
