-- Begin a backup, whose instant is now. Its id is higher than any before, even if the clock has gone back.
if copying then return '{"refused": "busy"}' end
if call('EXISTS', key('undo')) == 1 then return '{"refused": "leftovers"}' end
local earlier = kept_backups()
if #earlier >= args.most then return '{"refused": "full"}' end
local tried = redis.pcall('COPY', key('copying'), key('undo'))
if type(tried) == 'table' then return cjson.encode({refused = 'copy', cause = tried.err}) end

local id = math.max(now, (call('GET', key('last_backup')) or 0) + 1)
call('SET', key('last_backup'), id)
call('ZADD', key('backups'), now + args.within, id)
call('SET', key('copying'), string.format('watch %d', id), 'PX', args.within)
return cjson.encode({id = id, keys = call('HKEYS', key('keyring'))})
