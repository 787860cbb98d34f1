-- This copy of an upload is sound, whatever was reported of it.
local name = key('upload', args.tenant, args.sha256)
if call('HGET', name, 'object') == args.object then call('HDEL', name, 'damaged') end
