-- Nothing is left under a key before `generation`, so the next `key rotate` begins a new rotation.
if tonumber(call('HGET', key('rotation'), 'generation')) == args.generation then
  call('HDEL', key('rotation'), 'unfinished')
end
