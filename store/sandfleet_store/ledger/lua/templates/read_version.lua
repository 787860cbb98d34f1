-- The given `version` of a tenant's template, or else its current one. Null if there is none.
local current = call('HGET', key('templates', args.tenant), args.name)
local number = args.version or current
local id = current and call('HGET', key('versions', args.tenant, args.name), number)
if not id then return end
local build, created, document = unpack(call('HMGET', key('snapshot', id), 'source', 'created', 'document'))
return cjson.encode({name = args.name, version = tonumber(number), id = id, current = number == current,
                     build = build, created = created, document = document})
