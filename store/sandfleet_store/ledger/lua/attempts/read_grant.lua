-- A job's grant, that of the snapshot which it starts from, and what approvers have to do with it.
local grant, verdict, export, resume, source, woken, grades = unpack(
  call('HMGET', key('job', args.id), 'grant', 'verdict', 'export', 'resume', 'source', 'woken_from', 'grades'))
local snapshot = resume or source
return cjson.encode({
  grant = grant, verdict = call('HEXISTS', key('job', args.id), 'approved_changes') == 1 and 'approved' or verdict,
  export = export, snapshot = snapshot, woken = woken,
  inherited = snapshot and call('HGET', key('snapshot', snapshot), 'grant'),
  held_by = grades and call('HEXISTS', key('job', grades), 'export') == 1 and grades,
})
