-- Arguments: a Change. Returns 0 and the rows that conflict; or 2 and the limiter that refuses; or 1, the claimed row
-- (or ''), what limiters report (or 0), and the drained ids.
local version, writes, checks, parts, counts, drops, claim, new_work, limiters = unpack(args, 1, 9)
local KEEP_DUE = -1

local conflicts, before, NO_ROW = {0}, {}, {'', nil, '', '', ''}
local function expect(id, expected, was_due, was_joined)
  local row = call('GET', P .. id)
  local found = row and {split(row)} or NO_ROW
  if found[1] ~= expected
    or (was_due ~= 0 and tonumber(call('ZSCORE', P .. 's:' .. found[2], id)) ~= was_due)
    or (was_joined >= 0 and (tonumber(string.match(found[4], '%d+$')) or 0) ~= was_joined)
  then
    reply_row(conflicts, id)
  end
  return found
end
local lets_go = {}
for _, write in ipairs(writes) do
  local id, key = write[1], write[8]
  before[id] = expect(id, write[2], write[10], write[11])
  if key == '' or key ~= before[id][5] then lets_go[id] = true end
end
for _, check in ipairs(checks) do expect(check[1], check[2], 0, -1) end
for _, write in ipairs(writes) do
  local key = write[8]
  local holder = key ~= '' and key ~= before[write[1]][5] and call('HGET', bucket(key))
  if holder and not lets_go[holder] then
    reply_row(conflicts, holder, nil, key)
    if conflicts[#conflicts] == holder then conflicts[#conflicts] = nil end -- A damaged row left its key behind.
  end
end
if #conflicts > 1 then return conflicts end
for i, change in ipairs(limiters) do
  limiters[i] = open_limiter(change)
  if not limiters[i] then return {2, change[1]} end
end

-- A full server refuses a script only at its first write, and never a DEL: so accepted jobs can still end.
if not new_work then call('DEL', P) end

local function plus(text, add)
  if add[1] == 0 and add[2] == 0 and add[3] == 0 and add[4] == 0 and add[5] == 0 and add[6] == 0 then return text end
  local sum, i = {unpack(add)}, 1
  for number in string.gmatch(text, '[^,]+') do
    sum[i] = sum[i] + tonumber(number)
    i = i + 1
  end
  return table.concat(sum, ','), sum[1]
end

local listed = {}
local function index_of(name)
  if not listed[name] then
    listed[name] = short(name)
    if call('HEXISTS', P .. 'indexes', listed[name]) == 0 then
      call('ZADD', P .. 'names', 0, name) -- First, so that a torn log cannot leave an index out of the list.
      call('HSET', P .. 'indexes', listed[name], name)
    end
  end
  return listed[name]
end

local function put_part(owner, name, tag, position, data)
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

for _, limiter in ipairs(limiters) do move_jobs(limiter, version, index_of, put_part) end

for _, write in ipairs(writes) do
  local old_key = before[write[1]][5]
  if old_key ~= '' and old_key ~= write[8] then call('HDEL', bucket(old_key)) end
end

for _, write in ipairs(writes) do
  local id, _, index, due, token, data, add, key, started = unpack(write, 1, 9)
  local _, old_index, old_token, old_counts, old_key = unpack(before[id], 1, 5)
  if index == '' then
    call('DEL', P .. id)
  else
    index, started = index_of(index), started == 0 and '' or string.format('%d', started)
    -- The new entry first and the old one last: a torn log then leaves one too many, which readers drop.
    if due ~= KEEP_DUE then call('ZADD', P .. 's:' .. index, string.format('%d', due), id) end
    call('SET', P .. id, join(version, index, token, (plus(old_counts, add)), key, started, data))
    if key ~= '' and key ~= old_key then
      local hash, field = bucket(key)
      call('HSET', hash, field, id)
    end
  end
  if old_index and old_index ~= index then call('ZREM', P .. 's:' .. old_index, id) end
  if old_token ~= token then
    if old_token ~= '' then call('SREM', P .. 't:' .. old_token, id) end
    if token ~= '' then call('SADD', P .. 't:' .. token, id) end
  end
end

for _, part in ipairs(parts) do put_part(unpack(part)) end

for _, owner in ipairs(drops) do
  local key = P .. 'p:' .. owner
  for _, tag in ipairs(call('SMEMBERS', key .. ':')) do call('UNLINK', key .. ':' .. tag) end
  call('UNLINK', key, key .. ':')
end

local reply = {1, '', limiters[1] and {{}, {}} or 0}
for _, limiter in ipairs(limiters) do give_places(limiter, version, index_of, put_part, unpack(reply[3])) end

for _, count in ipairs(counts) do
  local id, add = count[1], count[2]
  local row = call('GET', P .. id)
  if row then
    local row_version, index, token, old_counts, key, started, at = split(row)
    local new_counts, open = plus(old_counts, add)
    if add[1] < 0 and open == 0 then
      row_version = version
      local due = tonumber(call('ZSCORE', P .. 's:' .. index, id)) or 0
      if due >= NEVER then call('ZADD', P .. 's:' .. index, due - NEVER, id) end
      reply[#reply + 1] = id
    end
    call('SET', P .. id, join(row_version, index, token, new_counts, key, started, string.sub(row, at)))
  end
end

if claim and call('EXISTS', P .. claim[5]) == 0 then
  local index, to, token, due, _, now = unpack(claim)
  -- Not ZPOPMIN. After a crash, Redis can replay a torn script beside its repeat, and would pop another job.
  index = short(index)
  local lane = P .. 's:' .. index
  for _ = 1, 100 do
    local id = call('ZRANGE', lane, '0', '0')[1]
    if not id then break end
    local row = call('GET', P .. id)
    local _, own_index, _, row_counts, key, started, at = split(row or '')
    if row and (own_index == index or own_index == '') then
      local data = string.sub(row, at)
      due, started = string.format('%d', due), started == '' and string.format('%d', now) or started
      call('ZADD', P .. 's:' .. index_of(to), due, id)
      call('SADD', P .. 't:' .. token, id)
      call('SET', P .. id, join(version, index_of(to), token, row_counts, key, started, data))
      reply[2] = id .. '\n' .. due .. '\n' .. join(version, to, token, row_counts, key, started, data)
    end
    call('ZREM', lane, id)
    if reply[2] ~= '' then break end
  end
end
return reply
