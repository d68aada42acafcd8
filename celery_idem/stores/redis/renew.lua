-- Arguments: tokens, until.
call('DEL', P) -- Lets the script write on a full server; see commit.lua.
for _, token in ipairs(args[1]) do
  for _, id in ipairs(call('SMEMBERS', P .. 't:' .. token)) do
    local _, index, holder = split(call('GET', P .. id) or '')
    -- Not ZADD GT, which Redis 6.0 lacks.
    local due = holder == token and tonumber(call('ZSCORE', P .. 's:' .. index, id))
    if due and due < args[2] then call('ZADD', P .. 's:' .. index, string.format('%d', args[2]), id) end
  end
end
