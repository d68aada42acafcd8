-- Arguments: Wakeups. Returns sent, seen, touched, pace, ready and oldest for each.
call('DEL', P) -- Lets the script write on a full server; see commit.lua.
local reply = {}
for i, new in ipairs(args[1]) do
  local key, index = P .. 'w:' .. short(new[1]), P .. 's:' .. short(new[1])
  local known = call('HMGET', key, 'sent', 'seen', 'touched', 'pace')
  for n = 1, 3 do known[n] = math.max(tonumber(known[n]) or 0, new[n + 2]) end
  known[4] = new[6] ~= 0 and new[6] or tonumber(known[4]) or 0
  if new[5] ~= 0 or new[6] ~= 0 then
    call('HSET', key, 'sent', known[1], 'seen', known[2], 'touched', known[3], 'pace', known[4])
  end
  known[5] = call('EXISTS', P .. new[2]) == 0 and call('ZCARD', index) or 0
  known[6] = known[5] > 0 and tonumber(call('ZRANGE', index, 0, 0, 'WITHSCORES')[2]) or 0
  reply[i] = known
end
return reply
