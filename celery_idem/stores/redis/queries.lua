-- Arguments: the name of a query, then its own, as in the seam.
local queries = {}

function queries.time()
  local now = call('TIME')
  return now[1] * 1e6 + now[2]
end

function queries.read(ids)
  local reply = {}
  for _, id in ipairs(ids) do reply_row(reply, id) end
  return reply
end

function queries.holders(keys)
  local reply = {}
  for _, key in ipairs(keys) do
    local id = call('HGET', bucket(key))
    if id then reply_row(reply, id, nil, key) end
  end
  return reply
end

function queries.held(token)
  return queries.read(call('SMEMBERS', P .. 't:' .. token))
end

local repaired
local function is_repaired()
  if repaired == nil then
    local start = call('HGET', P .. 'repair', 'start')
    repaired = not start or start == server_start()
  end
  return repaired
end

function queries.indexes()
  local reply = {}
  local all = call('HGETALL', P .. 'indexes')
  for i = 1, #all, 2 do
    local index, name = all[i], all[i + 1]
    local due = call('ZRANGE', P .. 's:' .. index, 0, 0, 'WITHSCORES')[2]
    if due then
      reply[#reply + 1] = {name, tonumber(due)}
    elseif is_repaired() then -- Until then a row may lie outside this index, and its name is nowhere else.
      call('HDEL', P .. 'indexes', index)
    end
  end
  return reply
end

function queries.page(name, start, stop, limit)
  local index = short(name)
  local key, due, backwards = P .. 's:' .. index, start[1], stop < start[1]
  -- Bisect the rows that share the start's time: an `eta` can give it to any number of them.
  local low, high = call('ZCOUNT', key, '-inf', due - 1), call('ZCOUNT', key, '-inf', due)
  while low < high do
    local middle = math.floor((low + high) / 2)
    local id = call('ZRANGE', key, middle, middle)[1]
    if id < start[2] or (id == start[2] and not backwards) then low = middle + 1 else high = middle end
  end
  local first = backwards and call('ZCARD', key) - low or low
  local found = call(backwards and 'ZREVRANGE' or 'ZRANGE', key, first, first + limit - 1, 'WITHSCORES')
  local reply = {}
  for i = 1, #found, 2 do
    local time = tonumber(found[i + 1])
    if time == stop or (time > stop) == backwards then reply_row(reply, found[i], index) end
  end
  return reply
end

function queries.count(spans)
  local reply = {}
  for i, span in ipairs(spans) do reply[i] = call('ZCOUNT', P .. 's:' .. short(span[1]), span[2], span[3] - 1) end
  return reply
end

function queries.parts(owner, names)
  local reply = {}
  for _, name in ipairs(names) do
    local part = call('HGET', P .. 'p:' .. owner, name)
    if part then reply[#reply + 1] = name .. '\n' .. part end
  end
  return reply
end

function queries.tagged(owner, tag, after, limit)
  local key = P .. 'p:' .. owner .. ':' .. tag
  return queries.parts(owner, call('ZRANGEBYSCORE', key, after + 1, '+inf', 'LIMIT', 0, limit))
end

return queries[args[1]](unpack(args, 2))
