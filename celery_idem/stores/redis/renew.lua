-- Arguments: tokens, until.
call('DEL', P) -- Lets the script write on a full server; see commit.lua.
for _, token in ipairs(args[1]) do
  for _, id in ipairs(call('SMEMBERS', P .. 't:' .. token)) do
    local _, index = split(call('GET', P .. id) or '')
    call('ZADD', P .. 's:' .. index, 'XX', 'GT', args[2], id)
  end
end
