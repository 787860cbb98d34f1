-- Record an object before it is written, so that it is collected if its upload never completes.
-- A tenant's counts from now on, or is refused.
if args.tenant then
  local refusal = stored_refusal(args.tenant, args.size) or small_record_refusal(args.tenant)
  if refusal then return cjson.encode(refusal) end
  set_charge(args.object, args.tenant, INDEX_BYTES, args.size)
end
call('ZADD', key('garbage'), now + args.complete_within, args.object)
