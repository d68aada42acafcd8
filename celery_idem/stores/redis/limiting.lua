-- Put in front of commit.lua for a change with limiters: the steps of stores/limiting.py.
-- A limiter's counts are the sizes of its two sets.
local MOST_PLACED, SKEW = 1000, 1e7
local LIMITERS = 'upkeep|||["celery_idem.limiter",""]'
local STATE = '^' .. string.rep('(%-?%d+),', 7) .. '\n(.*)'

local function digits(number)
  return string.format('%d', number)
end

local function position_of(limiter, job)
  local position = tonumber(string.match(call('HGET', limiter.parts, job) or '', '\n(%d+)'))
  if not position then
    position = limiter.last_position + 1
    limiter.last_position = position
  end
  return position
end

-- Writes nothing. Returns the limiter, or nil if it refuses the take.
local function open_limiter(change)
  local id, now, rules, tunes, lanes, take = unpack(change, 1, 6)
  local row = call('GET', P .. id) or ''
  local state = {string.match(string.sub(row, (select(7, split(row)))), STATE)}
  for i = 1, 7 do state[i] = tonumber(state[i]) or rules[i] or 0 end
  if state[7] - now < SKEW then now = math.max(now, state[7]) end
  local shift = tunes and rules[2] - state[2] or 0
  local capacity, interval, lead, ordered = unpack(tunes and rules or state, 1, 4)
  for i = 5, 6 do
    state[i] = state[i] ~= 0 and interval > 0 and math.min(state[i] + shift, now + interval + lead + SKEW) or 0
  end
  local limiter = {
    change = change, id = id, now = now, parts = P .. 'p:' .. id, lanes = state[8] or '',
    capacity = capacity, interval = interval, lead = lead, ordered = ordered,
    next_place = state[5], next_start = state[6], last_position = math.max(state[7], now),
    was_due = tonumber(call('ZSCORE', P .. 's:' .. short(LIMITERS), id)) or NEVER,
  }
  for _, lane in ipairs(lanes) do
    if not string.find('\n' .. limiter.lanes, '\n' .. lane .. '\n', 1, true) then
      limiter.lanes, limiter.has_new_lane = limiter.lanes .. lane .. '\n', true
    end
  end
  if take ~= '' then
    local is_new = not call('ZSCORE', limiter.parts .. ':placed', take)
    local placed = call('ZCARD', limiter.parts .. ':placed') + (is_new and 1 or 0)
    if (capacity > 0 and placed > capacity) or (is_new and call('EXISTS', limiter.parts .. ':queued') == 1) then return end
    if interval > 0 then
      if now < limiter.next_start - lead then return end
      limiter.next_start = math.max(limiter.next_start, now) + interval
    end
  end
  return limiter
end

local function save_limiter(limiter, version, index, due, counts)
  local data = string.format(
    '%d,%d,%d,%d,%d,%d,%d,\n%s', limiter.capacity, limiter.interval, limiter.lead, limiter.ordered,
    limiter.next_place, limiter.next_start, limiter.last_position, limiter.lanes)
  call('ZADD', P .. 's:' .. index, digits(due), limiter.id)
  call('SET', P .. limiter.id, join(version, index, '', counts, '', '', data))
end

-- Comes before the commit's rows are written, and leaves the limiter due. Then a torn log can neither leak a place
-- nor hold a job that is in no queue.
local function move_jobs(limiter, version, index_of, put_part)
  local id, take, leaves, waits = limiter.id, unpack(limiter.change, 6, 8)
  save_limiter(limiter, version, index_of(LIMITERS), limiter.now, '')
  if take ~= '' then put_part(id, take, 'placed', position_of(limiter, take), '1') end
  for _, job in ipairs(leaves) do put_part(id, job, '', 0, '') end
  for _, wait in ipairs(waits) do
    put_part(id, wait[1], 'queued', wait[2] ~= 0 and wait[2] or position_of(limiter, wait[1]), '1')
  end
end

local function give_places(limiter, version, index_of, put_part, woken, reminders)
  local id, now, capacity, interval, lead = limiter.id, limiter.now, limiter.capacity, limiter.interval, limiter.lead
  local queued, placed = call('ZCARD', limiter.parts .. ':queued'), call('ZCARD', limiter.parts .. ':placed')
  local room = math.min(queued, MOST_PLACED, capacity > 0 and capacity - placed or MOST_PLACED)
  if interval > 0 then
    local soonest = math.max(limiter.next_start, now)
    limiter.next_place = math.min(math.max(limiter.next_place, soonest), soonest + placed * interval)
    room = math.min(room, math.floor((now + lead - limiter.next_place) / interval) + 1)
  end
  local first = room > 0 and call('ZRANGE', limiter.parts .. ':queued', 0, room - 1, 'WITHSCORES') or {}
  for i = 1, #first, 2 do
    local job = first[i]
    local row = call('GET', P .. job)
    if row then
      local _, held, token, counts, key, started, at = split(row)
      names[held] = names[held] or call('HGET', P .. 'indexes', held) or ''
      local rest = string.match(names[held], '^held(|.*)')
      if rest then
        local lane = index_of('ready' .. rest)
        local due = math.max(tonumber(call('ZSCORE', P .. 's:' .. held, job)) or 0, now + (i - 1) / 2)
        call('ZADD', P .. 's:' .. lane, digits(due), job)
        call('SET', P .. job, join(version, lane, token, counts, key, started, string.sub(row, at)))
        call('ZREM', P .. 's:' .. held, job)
        woken[#woken + 1] = {job, 'ready' .. rest}
      end
      placed = placed + 1
    end
    put_part(id, job, 'placed', tonumber(first[i + 1]), row and '1' or '')
    queued, limiter.next_place = queued - 1, limiter.next_place + interval
  end

  local due = queued + placed > 0 and NEVER or limiter.next_start
  if queued > 0 and (capacity == 0 or placed < capacity) then due = math.max(now, limiter.next_place - lead) end
  if queued > 0 and limiter.ordered == 0 and string.find(limiter.lanes, '\n.') then
    local look_at, looked = unpack(limiter.change, 9, 10)
    due = math.min(due, look_at, limiter.has_new_lane and now or looked and NEVER or limiter.was_due)
  end
  if queued + placed == 0 and due <= now then
    call('DEL', P .. id)
    call('ZREM', P .. 's:' .. index_of(LIMITERS), id)
  else
    save_limiter(limiter, version, index_of(LIMITERS), due, queued .. ',' .. placed .. ',0,0,0,0')
    if queued > 0 and due ~= NEVER and due ~= limiter.was_due then reminders[#reminders + 1] = {id, due} end
  end
end

