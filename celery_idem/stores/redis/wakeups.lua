-- Arguments: Wakeups, cap. Returns sent, seen, touched, pace, ready, oldest and take for each.
local reply, counting = {}, args[2] > 0
for i, new in ipairs(args[1]) do
  local name, unless, _, new_seen, now, new_pace, _, _, take, window = unpack(new)
  local key, index = P .. 'w:' .. short(name), P .. 's:' .. short(name)
  local known = call('HMGET', key, 'sent', 'seen', 'touched', 'pace')
  for n = 1, 4 do known[n] = tonumber(known[n]) or 0 end
  local sent, seen, touched, pace = unpack(known)
  local ready = counting and call('EXISTS', P .. unless) == 0 and call('ZCARD', index) or 0
  local oldest = ready > 0 and tonumber(call('ZRANGE', index, 0, 0, 'WITHSCORES')[2]) or 0
  if seen < new_seen and new_seen <= sent then seen, touched = new_seen, now end
  if new_pace ~= 0 then pace = new_pace end
  if (counting and ready == 0) or sent + take - seen > window then take = 0 end
  if take > 0 then sent, touched = sent + take, now end
  if take > 0 or seen ~= known[2] or pace ~= known[4] then
    call('DEL', P) -- Lets the script write on a full server; see commit.lua.
    call('HSET', key, 'sent', sent, 'seen', seen, 'touched', touched, 'pace', pace)
  end
  reply[i] = {sent, seen, touched, pace, ready, oldest, take}
end
return reply
