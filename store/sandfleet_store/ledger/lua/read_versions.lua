-- The current version of each of a tenant's templates. With `name`, that template's: the current one, the
-- given `version`, or `all`.
local found = {}
local currents = args.name and {[args.name] = call('HGET', key('templates', args.tenant), args.name) or nil}
for name, current in pairs(currents or hash(key('templates', args.tenant))) do
  local versions = key('versions', args.tenant, name)
  for _, number in ipairs(args.all and call('HKEYS', versions) or {args.version or current}) do
    local id = call('HGET', versions, number)
    if id then
      local build, created, document = unpack(call('HMGET', key('snapshot', id), 'source', 'created', 'document'))
      found[#found + 1] = {name = name, version = tonumber(number), id = id, current = number == current,
                           build = build, created = created, document = document}
    end
  end
end
return cjson.encode(found)
