-- Stop a batch at its owner's request.
if call('HGET', key('batch', args.id), 'tenant') == args.tenant
  and stop_batch(args.id, 'cancelled', 'it was cancelled on request') then
  audit(args.tenant, {event = 'batch.cancelled', subject = args.id, actor = args.actor})
end
