-- Arguments: now, until. Returns how many rows it has put back into their index.
--
-- A crash can tear the last script in the append-only log. Redis keeps the torn half in the file, and replays it at a
-- later start. So after each start of the server every row is checked once, a step in each call.
local now, lease_end = string.format('%d', args[1]), string.format('%d', args[2])
local STEP = 1000

local start = server_start()
local checked, checking, cursor = unpack(call('HMGET', P .. 'repair', 'start', 'checking', 'cursor'), 1, 3)
if checked == start then return 0 end
call('DEL', P) -- Lets the script write on a full server; see commit.lua.

local mended = 0
local function check(id)
  local _, index, token, _, key = split(call('GETRANGE', P .. id, 0, 399))
  if call('HEXISTS', P .. 'indexes', index) == 0 then return end -- It is no row.
  local placed, holder = call('ZSCORE', P .. 's:' .. index, id), key ~= '' and call('HGET', bucket(key))
  if holder and holder ~= id and not placed then -- Its sender heard of no success, and has sent the job again.
    call('DEL', P .. id)
    return
  end
  if key ~= '' and not holder then
    local hash, field = bucket(key)
    call('HSET', hash, field, id)
  end
  if token ~= '' then call('SADD', P .. 't:' .. token, id) end
  if not placed then mended = mended + call('ZADD', P .. 's:' .. index, token ~= '' and lease_end or now, id) end
end

local found = {'0', {}}
if checked then -- Otherwise this is the store's first sweep.
  found = call('SCAN', checking == start and cursor or '0', 'MATCH', P .. '*', 'COUNT', STEP)
end
for _, name in ipairs(found[2]) do
  if call('TYPE', name).ok == 'string' then check(string.sub(name, #P + 1)) end
end
if found[1] == '0' then
  call('HSET', P .. 'repair', 'start', start)
else
  call('HSET', P .. 'repair', 'checking', start, 'cursor', found[1])
end
return mended
