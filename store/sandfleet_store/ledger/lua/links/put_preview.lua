-- Store a preview URL for `keep`. Returns false if its sandbox has `most` others, or its quota's refusal.
local name, index = key('preview', args.id), key('previews', args.sandbox)
if call('EXISTS', name) == 1 then return 'true' end
call('ZREMRANGEBYSCORE', index, '-inf', now)
if call('ZCARD', index) >= args.most then return 'false' end
local refusal = small_record_refusal(args.tenant)
if refusal then return cjson.encode(refusal) end

call('SET', name, args.stored, 'PX', args.keep)
count_expiring(args.tenant, name)
call('ZADD', index, now + args.keep, args.id)
if call('PTTL', index) < tonumber(args.keep) then call('PEXPIRE', index, args.keep) end
for _, sandbox in ipairs(due('linked', 100)) do call('ZREM', key('linked'), sandbox) end
call('ZADD', key('linked'), 'GT', now + args.keep, args.sandbox)
audit(args.tenant, {event = 'preview.created', subject = args.sandbox, actor = args.actor, more = args.more})
return 'true'
