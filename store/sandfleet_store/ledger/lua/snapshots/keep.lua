-- Keep a snapshot for at least `keep` from now. False if it is gone.
if call('EXISTS', key('snapshot', args.id)) == 0 then return 'false' end
keep_snapshot(args.id, args.keep)
return 'true'
