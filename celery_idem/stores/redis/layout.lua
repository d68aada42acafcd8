-- Put in front of every script. KEYS[1] is "{prefix}:", so all keys share one Cluster slot. None expires.
--
--   r:ID           string  version, SHELF, token, counts and data, a line each (a hash would triple its size)
--   s:SHELF        zset    id by due
--   shelves        hash    SHELF -> the shelf's name; an empty shelf is removed when they are listed
--   t:TOKEN        set     the ids under this lease
--   p:OWNER        hash    name -> tag, position and data, a line each
--   p:OWNER:TAG    zset    name by position
--   p:OWNER:       set     the tags in use
--   h:SHELF        hash    sent, seen, touched, pace
--
-- SHELF is a short digest of a shelf's name, which every row has to hold.
-- ARGV[1] holds a script's arguments as one MessagePack array.
local P = KEYS[1]
local call = redis.call
local args = cmsgpack.unpack(ARGV[1])

local function short(name)
  return string.sub(redis.sha1hex(name), 1, 12)
end

-- Returns version, shelf, token, counts and where the data starts. A value that is not a row reads as one
-- with nothing but data, which the layer above reports as damaged.
local function split(row)
  local version, shelf, token, counts, at = string.match(row, '^([^\n]*)\n([^\n]*)\n([^\n]*)\n([%d,-]*)\n()')
  if version then return version, shelf, token, counts, at end
  return 'damaged', '', '', '', 1
end

local function join(version, shelf, token, counts, data)
  return version .. '\n' .. shelf .. '\n' .. token .. '\n' .. counts .. '\n' .. data
end

-- Appends a row to a reply with its id and due time in front, or its id alone if there is none.
local names = {}
local function reply_row(reply, id, shelf)
  local row = call('GET', P .. 'r:' .. id)
  if not row then
    reply[#reply + 1] = id
    return reply
  end
  local version, own_shelf, token, counts, at = split(row)
  -- Only its shelf knows where a foreign value lies. It becomes a row there, so that it can be set aside.
  if shelf and own_shelf == '' then call('SET', P .. 'r:' .. id, join(version, shelf, '', '', row)) end
  shelf = shelf or own_shelf
  local due = call('ZSCORE', P .. 's:' .. shelf, id) or '0'
  names[shelf] = names[shelf] or call('HGET', P .. 'shelves', shelf) or ''
  reply[#reply + 1] = id .. '\n' .. due .. '\n' .. join(version, names[shelf], token, counts, string.sub(row, at))
  return reply
end

