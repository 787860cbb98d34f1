-- Read a tenant's bytes. With `more`, also the refusal that so many further ones in the store would meet,
-- and with `record` the one that a small record in Redis would.
return cjson.encode({
  stored = stored_by(args.tenant), ledger = (ledger_of(args.tenant)),
  refusal = args.more and stored_refusal(args.tenant, args.more) or args.record and small_record_refusal(args.tenant),
})
