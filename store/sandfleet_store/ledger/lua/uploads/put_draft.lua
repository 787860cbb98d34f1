-- Keep a token's draft for `keep`. Returns the refusal of the tenant's quota, if there is one.
local name = key('draft', args.tenant, args.owner, args.name)
local refusal = ledger_refusal(args.tenant, #args.text - call('STRLEN', name))
if refusal then return cjson.encode(refusal) end
call('SET', name, args.text, 'PX', args.keep)
count_expiring(args.tenant, name)
