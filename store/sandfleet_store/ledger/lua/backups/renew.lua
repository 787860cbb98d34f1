-- A backup is still being taken. With `phase` it goes on to that one. Returns false if it has lapsed.
if not copying or string.match(copying, '%d+') ~= args.id then return 'false' end
call('SET', key('copying'), args.phase and args.phase .. ' ' .. args.id or copying, 'PX', args.within)
return cjson.encode(call('ZADD', key('backups'), 'XX', 'GT', now + args.within, args.id) >= 0)
