-- A copy that was reported as missing is there. One whose bytes were wrong stays marked, as not every check would see that.
local part = load_part(args.name)
if part and part.object == args.object and part.damaged == 'missing' then
  call('HDEL', part.key, 'damaged')
  index_chunks(part)
end
