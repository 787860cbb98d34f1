-- Those of a tenant's volumes that exist, by name.
local found = {}
for _, name in ipairs(args.names) do
  local volume, line = hash(volume_key(args.tenant, name)), key('holders', args.tenant, name)
  if volume.name then
    volume.cache, volume.holder, volume.in_line = is_cache(args.tenant, name), first_in(line), call('ZCARD', line)
    volume.document = volume.version and call('HGET', key('snapshot', volume.version), 'document')
    found[name] = volume
  end
end
return cjson.encode(found)
