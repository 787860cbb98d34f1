-- Run plain commands as one change, which a backup can undo like any other. Their words are in ARGV, and `sizes` has
-- the number of each one's. Returns the replies.
local at, replies = 2, {}
for i, size in ipairs(args.sizes) do
  replies[i] = call(unpack(ARGV, at, at + size - 1))
  at = at + size
end
return cjson.encode(replies)
