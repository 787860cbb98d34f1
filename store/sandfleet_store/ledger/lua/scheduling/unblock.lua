-- Put blocked jobs back in their lanes, once their tenant has room in the store. Returns true while there may be more.
for _, tenant in ipairs(call('SMEMBERS', key('blocked_tenants'))) do
  if call('EXISTS', key('blocked', tenant)) == 0 then
    call('SREM', key('blocked_tenants'), tenant)
  elseif not store_is_full(tenant) then
    for _, id in ipairs(call('ZRANGE', key('blocked', tenant), 0, 199)) do
      local job = load_job(id)
      call('ZREM', key('blocked', tenant), id)
      if job and job.state == 'queued' then  -- a server of an earlier release may have cancelled it
        call('HDEL', job.key, 'blocked')
        enter_lane(job)
      end
    end
    return 'true'
  end
end
return 'false'
