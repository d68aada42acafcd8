-- Put in front of every script. KEYS[1] is "{prefix}/", so all keys share one Cluster slot. None expires.
--
--   ID             string  version, INDEX, token, counts, key, started and data, a line each
--   k:BUCKET       hash    the rest of a key -> the id of the row that holds it
--   s:INDEX        zset    id by due
--   indexes        hash    INDEX -> the index's name; an empty index is removed when they are listed
--   names          zset    the same names, in order
--   t:TOKEN        set     the ids under this lease
--   p:OWNER        hash    name -> tag, position and data, a line each
--   p:OWNER:TAG    zset    name by position
--   p:OWNER:       set     the tags in use
--   w:INDEX        hash    sent, seen, touched, pace
--   repair         hash    start: the server's start after which every row was checked; and how far a check has come
--
-- A row is a string, since a hash would triple its size. INDEX is a short digest of an index's name. BUCKET is the
-- start of a key: Redis packs small hashes, which halves what a key costs.
-- ARGV[1] holds a script's arguments as one MessagePack array.
local P, NEVER = KEYS[1], 4e15
local call = redis.call
local args = cmsgpack.unpack(ARGV[1])

local function short(name)
  return string.sub(redis.sha1hex(name), 1, 12)
end

local function bucket(key)
  return P .. 'k:' .. string.sub(key, 1, 3), string.sub(key, 4)
end

-- Returns version, index, token, counts, key, started and where the data starts. A value that is not a row reads
-- as one with nothing but data, which the layer above reports as damaged.
local function split(row)
  local version, index, token, counts, key, started, at =
    string.match(row, '^([^\n]*)\n([^\n]*)\n([^\n]*)\n([%d,-]*)\n([^\n]*)\n(%d*)\n()')
  if version then return version, index, token, counts, key, started, at end
  return 'damaged', '', '', '', '', '', 1
end

local function join(version, index, token, counts, key, started, data)
  return version .. '\n' .. index .. '\n' .. token .. '\n' .. counts .. '\n' .. key .. '\n' .. started .. '\n' .. data
end

-- Tells one start of the server from the next. Where INFO is forbidden, each day counts as one.
local function server_start()
  local info = redis.pcall('INFO', 'server')
  return type(info) == 'string' and string.match(info, 'run_id:(%x+)') or tostring(math.floor(call('TIME')[1] / 86400))
end

-- Appends a row to a reply with its id and due time in front, or its id alone if there is none. The caller may know
-- its `index` or `key`, which a damaged row does not.
local names = {}
local function reply_row(reply, id, index, key)
  local row = call('GET', P .. id)
  if not row then
    reply[#reply + 1] = id
    return reply
  end
  local version, own_index, token, counts, own_key, started, at = split(row)
  if index and own_index ~= '' and own_index ~= index then -- A torn log has left this entry behind; see repair.lua.
    call('ZREM', P .. 's:' .. index, id)
    return reply
  end
  -- A foreign value becomes a row in the index where it was found, so that it can be set aside.
  if index and own_index == '' then call('SET', P .. id, join(version, index, '', '', '', '', row)) end
  index = index or own_index
  local due = call('ZSCORE', P .. 's:' .. index, id) or '0'
  names[index] = names[index] or call('HGET', P .. 'indexes', index) or ''
  reply[#reply + 1] =
    id .. '\n' .. due .. '\n' .. join(version, names[index], token, counts, key or own_key, started, string.sub(row, at))
  return reply
end

