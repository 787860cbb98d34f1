-- This copy of an upload is missing or damaged. Clients that ask are told to send it again.
local name = key('upload', args.tenant, args.sha256)
if call('HGET', name, 'object') == args.object then call('HSET', name, 'damaged', 1) end
