-- Arguments: Hints. Returns sent, seen, touched, pace, ready and oldest for each.
call('DEL', P) -- Lets the script write on a full server; see commit.lua.
local reply = {}
for i, new in ipairs(args[1]) do
  local key, shelf = P .. 'h:' .. short(new[1]), P .. 's:' .. short(new[1])
  local hint = call('HMGET', key, 'sent', 'seen', 'touched', 'pace')
  for n = 1, 3 do hint[n] = math.max(tonumber(hint[n]) or 0, new[n + 2]) end
  hint[4] = new[6] ~= 0 and new[6] or tonumber(hint[4]) or 0
  if new[5] ~= 0 or new[6] ~= 0 then
    call('HSET', key, 'sent', hint[1], 'seen', hint[2], 'touched', hint[3], 'pace', hint[4])
  end
  hint[5] = call('EXISTS', P .. 'r:' .. new[2]) == 0 and call('ZCARD', shelf) or 0
  hint[6] = hint[5] > 0 and tonumber(call('ZRANGE', shelf, 0, 0, 'WITHSCORES')[2]) or 0
  reply[i] = hint
end
return reply
