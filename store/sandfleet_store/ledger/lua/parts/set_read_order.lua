-- Remember the order in which guests read a part's chunks, for as long as the part is stored.
local name = key('part', args.name)
if call('EXISTS', name) == 0 then return end
local growth = #args.order - call('HSTRLEN', name, 'order')
call('HSET', name, 'order', args.order)
local tenant, ledger, stored = charge_of(name)
if tenant then set_charge(name, tenant, ledger + growth, stored) end
