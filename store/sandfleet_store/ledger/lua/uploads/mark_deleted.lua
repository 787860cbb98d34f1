-- An object, or a prefix of objects, has been deleted from the store.
call('ZREM', key('garbage'), args.object)
refund(args.object)
