-- A job's grant, that of the snapshot which it starts from, and what approvers have to do with it.
local grant, verdict, export, resume, source, woken, grades = unpack(
  call('HMGET', key('job', args.id), 'grant', 'verdict', 'export', 'resume', 'source', 'woken_from', 'grades'))
local snapshot = resume or source
return cjson.encode({
  grant = grant, verdict = verdict, export = export, snapshot = snapshot, woken = woken,
  inherited = snapshot and call('HGET', key('snapshot', snapshot), 'grant'),
  held_by = grades and call('HEXISTS', key('job', grades), 'export') == 1 and grades,
})
