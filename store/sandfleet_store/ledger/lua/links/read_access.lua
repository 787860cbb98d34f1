-- The first `limit` pairs of a sandbox and a key that were noted at the time `mark` or later, and the time of the last.
local found = call('ZRANGEBYSCORE', key('access'), args.mark, '+inf', 'LIMIT', 0, args.limit)
return cjson.encode({found, #found > 0 and call('ZSCORE', key('access'), found[#found]) or args.mark})
