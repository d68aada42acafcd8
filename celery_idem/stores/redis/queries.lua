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

function queries.indexes(spans, limit)
  local reply = {}
  for _, span in ipairs(spans) do
    local after, last = span[1], #reply + limit
    while after and #reply < last do
      local found = call('ZRANGEBYLEX', P .. 'names', '(' .. after, '(' .. span[2], 'LIMIT', 0, last - #reply)
      after = #found == last - #reply and found[#found] -- Empty indexes do not count, so there may be room for more.
      for _, name in ipairs(found) do
        local index = short(name)
        local due = call('ZRANGE', P .. 's:' .. index, 0, 0, 'WITHSCORES')[2]
        if due then
          reply[#reply + 1] = {name, tonumber(due)}
        elseif is_repaired() then -- Until then a row may lie outside this index, and its name is nowhere else.
          call('HDEL', P .. 'indexes', index)
          call('ZREM', P .. 'names', name)
        end
      end
    end
  end
  return reply
end

-- The ids of a page, and the due time of the last.
local function page_ids(index, start, stop, limit)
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
  local ids, last = {}, nil
  for i = 1, #found, 2 do
    local time = tonumber(found[i + 1])
    if time == stop or (time > stop) == backwards then ids[#ids + 1], last = found[i], time end
  end
  return ids, last
end

function queries.page(name, start, stop, limit)
  local index, reply = short(name), {}
  for _, id in ipairs((page_ids(index, start, stop, limit))) do reply_row(reply, id, index) end
  return reply
end

function queries.sift(name, start, stop, limit, needles)
  local index, reply, keys = short(name), {}, {}
  local ids, last = page_ids(index, start, stop, limit)
  for i, id in ipairs(ids) do keys[i] = P .. id end
  for i, row in ipairs(#keys > 0 and call('MGET', unpack(keys)) or {}) do
    local data = string.lower(string.sub(row or '', string.find(row or '', '{', 1, true) or 1))
    for _, needle in ipairs(needles) do
      if string.find(data, needle, 1, true) or string.find(ids[i], needle, 1, true) == 1 then
        reply_row(reply, ids[i], index)
        break
      end
    end
  end
  return {reply, #ids == limit and {last, ids[#ids]} or {}}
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
