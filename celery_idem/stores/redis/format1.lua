-- Fences, reads and deletes format 1. Arguments: the name of a request, then its own.
-- Its keys start with "{prefix}:", which is in the same Cluster slot as today's "{prefix}/".
--
--   r:ID           string  version, SHELF, token, counts and data, a line each
--   s:SHELF        zset    id by due
--   shelves        hash    SHELF -> the shelf's name
--   p:OWNER        hash    name -> tag, position and data, a line each
--   p:OWNER:TAG    zset    name by position
--   t:TOKEN, h:SHELF and p:OWNER: are only deleted.
--
-- The fence moves `shelves` and each s:SHELF to f:shelves and f:SHELF, and puts a string in the place of `shelves`.
-- Format 1 uses that hash before it returns or stores any row, and so gets WRONGTYPE. Its claim first takes an id off
-- a shelf, and Redis does not roll that back, which is why the shelves have to move too.
local OLD = string.sub(P, 1, -2) .. ':'
local SHELVES, MOVED, LARGEST_REPLY = OLD .. 'shelves', OLD .. 'f:', 4e6
local requests = {}

function requests.stage()
  local found = call('TYPE', SHELVES).ok
  if found == 'hash' then return 'open' end
  if found == 'none' then -- An empty store is fenced at once, so that no old sender can strand a job in it.
    call('DEL', P) -- Lets the script write on a full server; see commit.lua.
    call('SET', SHELVES, 'done')
  end
  return call('GET', SHELVES)
end

function requests.pulse(turn)
  local reply, shelves = {'0'}, requests.stage() == 'open' and call('HGETALL', SHELVES) or {}
  for i = 1, #shelves, 2 do
    local shelf = OLD .. 's:' .. shelves[i]
    reply[1] = call('ZSCORE', shelf, turn) or reply[1]
    local leases = string.match(shelves[i + 1], '^running|') and call('ZRANGE', shelf, 0, -1, 'WITHSCORES') or {}
    for n = 2, #leases, 2 do reply[#reply + 1] = leases[n] end
  end
  return reply
end

function requests.fence()
  if requests.stage() ~= 'open' then return end
  call('DEL', P)
  for _, shelf in ipairs(call('HKEYS', SHELVES)) do
    if call('EXISTS', OLD .. 's:' .. shelf) == 1 then call('RENAME', OLD .. 's:' .. shelf, MOVED .. shelf) end
  end
  call('RENAME', SHELVES, MOVED .. 'shelves')
  call('SET', SHELVES, 'fenced')
end

function requests.finish()
  call('DEL', P)
  call('SET', SHELVES, 'done')
end

function requests.clear(cursor)
  local found = call('SCAN', cursor, 'MATCH', OLD .. '[rsfpth]:*', 'COUNT', 2000)
  for _, key in ipairs(found[2]) do call('UNLINK', key) end
  return found[1]
end

local reads = {}

function reads.count()
  local count = 0
  for _, shelf in ipairs(call('HKEYS', MOVED .. 'shelves')) do count = count + call('ZCARD', MOVED .. shelf) end
  return count
end

-- Not by shelf: a torn log can leave a row on none, or on two.
function reads.scan(cursor, count)
  local found = call('SCAN', cursor, 'MATCH', OLD .. 'r:*', 'COUNT', count)
  for i, key in ipairs(found[2]) do found[2][i] = string.sub(key, #OLD + 3) end
  return found
end

local function shelf_with(id)
  for _, shelf in ipairs(call('HKEYS', MOVED .. 'shelves')) do
    if call('ZSCORE', MOVED .. shelf, id) then return shelf end
  end
  return ''
end

-- Returns the id, shelf, due time, token, counts and data. A foreign value has nothing but data.
local function old_row(id)
  local row = call('GET', OLD .. 'r:' .. id)
  if not row then return false end
  local shelf, token, counts, at = string.match(row, '^[^\n]*\n([^\n]*)\n([^\n]*)\n([%d,-]*)\n()')
  shelf = shelf or shelf_with(id)
  local due = call('ZSCORE', MOVED .. shelf, id) or call('TIME')[1] .. '000000'
  local name = call('HGET', MOVED .. 'shelves', shelf) or ''
  return table.concat({id, name, due, token or '', counts or '', string.sub(row, at or 1)}, '\n')
end

-- Answers for as many of the ids as fit one reply.
function reads.read(ids)
  local reply, size = {}, 0
  for i, id in ipairs(ids) do
    reply[i] = old_row(id)
    size = size + #(reply[i] or '')
    if size > LARGEST_REPLY then break end
  end
  return reply
end

function reads.parts(owner, names, largest)
  local reply, size = {}, 0
  for _, name in ipairs(names) do
    local part = call('HGET', OLD .. 'p:' .. owner, name)
    if part then reply[#reply + 1], size = name .. '\n' .. part, size + #part end
    if largest and size > largest then break end
  end
  return reply
end

function reads.tagged(owner, tag, after, limit)
  local names = call('ZRANGEBYSCORE', OLD .. 'p:' .. owner .. ':' .. tag, after + 1, '+inf', 'LIMIT', 0, limit)
  return reads.parts(owner, names, LARGEST_REPLY)
end

if reads[args[1]] and requests.stage() ~= 'fenced' then
  return redis.error_reply('ERR Another `idem migrate` has converted the store meanwhile')
end
return (requests[args[1]] or reads[args[1]])(unpack(args, 2))
