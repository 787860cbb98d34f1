-- Whether an archived job counts as deleted, though its objects are still there: it was removed or has expired,
-- or a restore has undone its submit.
if call('ZSCORE', key('deferred'), args.prefix) or call('ZSCORE', key('garbage'), args.prefix) then return 'true' end
if call('HEXISTS', key('readers'), args.id) == 1 then return 'false' end
return cjson.encode(args.finished <= tonumber(call('GET', key('expired')) or -1) or was_undone(args.created))
