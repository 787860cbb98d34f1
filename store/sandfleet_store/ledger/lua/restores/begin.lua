-- Take a Redis that has no ledger, or half of one, for the restore `id`. No release starts on this format.
local format = call('GET', key('format'))
if format and format ~= args.format then return 'false' end
call('SET', key('format'), args.format)
call('SET', key('copying'), 'restore ' .. args.id)
return 'true'
