-- How many of a tenant's oldest audit events to read at once: at most `most`, and none after they pass `bytes`.
local list, count, size = key('audit', args.tenant), 0, 0
while count < args.most and size < args.bytes do
  local event = call('LINDEX', list, count)
  if not event then break end
  count, size = count + 1, size + #event
end
return tostring(count)
