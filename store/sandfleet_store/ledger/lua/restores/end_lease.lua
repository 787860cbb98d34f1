-- End one of the leases in a restored ledger, since its worker has gone on to other things. Returns false if none is left.
local name = call('ZRANGE', key('leases'), 0, 0)[1]
if name then end_lease(name, 'the fleet was restored from a backup') end
return cjson.encode(name ~= nil)
