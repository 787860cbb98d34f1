-- Keep what a backup refers to `until` that time, or no longer. Returns false if it was not kept up to now.
if copying and string.match(copying, '%d+') == args.id then call('DEL', key('copying')) end
if tonumber(call('ZSCORE', key('backups'), args.id) or 0) <= now then return 'false' end
call('ZADD', key('backups'), args['until'] or now, args.id)
return 'true'
