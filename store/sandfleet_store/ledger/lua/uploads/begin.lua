-- Record an object before it is written, so that it is collected if its upload never completes.
-- A tenant's counts from now on, or is refused.
if args.tenant then
  local refusal = past_stored(args.tenant, args.size) or no_room_in_ledger(args.tenant)
  if refusal then return cjson.encode(refusal) end
  set_charge(args.object, args.tenant, INDEX_BYTES, args.size)
end
call('ZADD', key('garbage'), now + args.complete_within, args.object)
return 'null'
