-- List the addresses of a server's host, and drop those that no server has announced of late.
call('ZREMRANGEBYSCORE', key('servers'), '-inf', now)
for _, address in ipairs(args.addresses) do call('ZADD', key('servers'), now + args.keep, address) end
