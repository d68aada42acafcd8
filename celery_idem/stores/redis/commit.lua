-- Arguments: a Change. Returns 0 and the rows that conflict, or 1, the claimed row (or ''), and the drained ids.
local version, writes, checks, parts, counts, drops, claim, new_work = unpack(args, 1, 8)
local NEVER, KEEP_DUE = 4e15, -1

local conflicts, before = {0}, {}
local function expect(id, expected, was_due)
  local row = call('GET', P .. 'r:' .. id)
  local found = row and {split(row)} or {''}
  if found[1] ~= expected or (was_due ~= 0 and tonumber(call('ZSCORE', P .. 's:' .. found[2], id)) ~= was_due) then
    reply_row(conflicts, id)
  end
  return found
end
for i, write in ipairs(writes) do before[i] = expect(write[1], write[2], write[9]) end
for _, check in ipairs(checks) do expect(check[1], check[2], 0) end
if #conflicts > 1 then return conflicts end

-- A full server refuses a script only at its first write, and never a DEL: so accepted jobs can still end.
if not new_work then call('DEL', P) end

local function plus(text, add)
  if add[1] == 0 and add[2] == 0 and add[3] == 0 and add[4] == 0 and add[5] == 0 then return text end
  local sum, i = {unpack(add)}, 1
  for number in string.gmatch(text, '[^,]+') do
    sum[i] = sum[i] + tonumber(number)
    i = i + 1
  end
  return table.concat(sum, ','), sum[1]
end

local listed = {}
local function shelf_of(name)
  if not listed[name] then
    listed[name] = short(name)
    call('HSET', P .. 'shelves', listed[name], name)
  end
  return listed[name]
end

for i, write in ipairs(writes) do
  local id, _, shelf, due, token, data, add, reset = unpack(write)
  local old_shelf, old_token, old_counts = before[i][2], before[i][3] or '', before[i][4] or ''
  if shelf == '' then
    call('DEL', P .. 'r:' .. id)
  else
    shelf = shelf_of(shelf)
    call('SET', P .. 'r:' .. id, join(version, shelf, token, plus(reset and '' or old_counts, add), data))
    if due ~= KEEP_DUE then call('ZADD', P .. 's:' .. shelf, due, id) end
  end
  if old_shelf and old_shelf ~= shelf then call('ZREM', P .. 's:' .. old_shelf, id) end
  if old_token ~= token then
    if old_token ~= '' then call('SREM', P .. 't:' .. old_token, id) end
    if token ~= '' then call('SADD', P .. 't:' .. token, id) end
  end
end

for _, part in ipairs(parts) do
  local owner, name, tag, position, data = unpack(part)
  local key = P .. 'p:' .. owner
  local old_tag = string.match(call('HGET', key, name) or '', '^[^\n]+')
  if data == '' then
    call('HDEL', key, name)
    if call('EXISTS', key) == 0 then
      call('DEL', key .. ':')
      listed = {}
    end
    tag = ''
  else
    call('HSET', key, name, tag .. '\n' .. string.format('%d', position) .. '\n' .. data)
  end
  if old_tag and old_tag ~= tag then call('ZREM', key .. ':' .. old_tag, name) end
  if tag ~= '' then
    call('ZADD', key .. ':' .. tag, position, name)
    if not listed[key .. tag] then listed[key .. tag] = call('SADD', key .. ':', tag) end
  end
end

for _, owner in ipairs(drops) do
  local key = P .. 'p:' .. owner
  for _, tag in ipairs(call('SMEMBERS', key .. ':')) do call('UNLINK', key .. ':' .. tag) end
  call('UNLINK', key, key .. ':')
end

local reply = {1, ''}
for _, count in ipairs(counts) do
  local id, add = count[1], count[2]
  local row = call('GET', P .. 'r:' .. id)
  if row then
    local row_version, shelf, token, old_counts, at = split(row)
    local new_counts, open = plus(old_counts, add)
    if add[1] < 0 and open == 0 then
      row_version = version
      local due = tonumber(call('ZSCORE', P .. 's:' .. shelf, id)) or 0
      if due >= NEVER then call('ZADD', P .. 's:' .. shelf, due - NEVER, id) end
      reply[#reply + 1] = id
    end
    call('SET', P .. 'r:' .. id, join(row_version, shelf, token, new_counts, string.sub(row, at)))
  end
end

if claim and call('EXISTS', P .. 'r:' .. claim[5]) == 0 then
  local shelf, to, token, due = unpack(claim)
  -- Not ZPOPMIN. After a crash, Redis can replay a torn script beside its repeat, and would pop another job.
  local line = P .. 's:' .. short(shelf)
  local id = call('ZRANGE', line, 0, 0)[1]
  if id then call('ZREM', line, id) end
  local row = id and call('GET', P .. 'r:' .. id)
  if row then
    local _, _, _, row_counts, at = split(row)
    local data = string.sub(row, at)
    call('SET', P .. 'r:' .. id, join(version, shelf_of(to), token, row_counts, data))
    call('SADD', P .. 't:' .. token, id)
    due = string.format('%d', due)
    call('ZADD', P .. 's:' .. shelf_of(to), due, id)
    reply[2] = id .. '\n' .. due .. '\n' .. join(version, to, token, row_counts, data)
  end
end
return reply
