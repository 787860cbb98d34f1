-- Delete some of what was saved for a backup that has ended. Returns true while there may be more.
local names = copying and {} or call('HRANDFIELD', key('undo'), 200)
for _, name in ipairs(names) do
  call('HDEL', key('undo'), name)
  call('UNLINK', key('undo', 'whole', name), key('undo', 'members', name))
end
return cjson.encode(#names > 0)
