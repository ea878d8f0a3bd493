-- Ends a lease and makes its writes. If it has been lost, or voided by a purge, its result is left only
-- for the nodes that wait. KEYS[5] on are the keys to write. Each has two arguments: its life, or 0 to
-- remove it, and its data.

local RECORD, LEASE, NEWS = KEYS[2], KEYS[3], KEYS[4]
local LIFE_WHEN_FULL = 1000
local token, channel, wake, version, stamp = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5]
local labels, tags, held_for, is_news_for_all, news_life = ARGV[6], ARGV[7], ARGV[8], ARGV[9] == '1', ARGV[10]

local lease = redis.pcall('HMGET', LEASE, 'token', 'awaited')
local is_held, is_awaited = lease[1] == token, lease[2]
if not (is_held or is_awaited) then
  return 0
end
-- A full Redis refuses this write, and none after the next.
local has_room = type(redis.pcall('HSET', LEASE, 'token', lease[1])) == 'number'
-- This is early, so that a write that fails still leaves the lease free.
if is_held then
  redis.call('DEL', LEASE)
end
if is_awaited then
  redis.call('PUBLISH', channel, wake)
end

local head, floor = open_log()
local is_void = not is_held or tonumber(stamp) ~= head and math.max(floor, last_purges(labels .. tags)) > tonumber(stamp)
-- Dated by when they were sent, which may be long ago. A version is the time that its lease began.
local time = digits(math.min(now(), version + held_for))

---@param key string
---@param life string milliseconds
---@param data string
local function write(key, life, data)
  local existing = redis.pcall('HGET', key, 'version')
  if life ~= '0' and type(existing) == 'string' and (tonumber(existing) or 0) > tonumber(version) then
    return
  end
  redis.call('DEL', key)
  -- With no room, a result is left only for the nodes that wait for it.
  if life ~= '0' and (has_room or is_awaited) then
    redis.call('HSET', key, 'version', version, 'stamp', stamp, 'time', time, 'tags', tags, 'data', data)
    redis.call('PEXPIRE', key, has_room and life or math.min(life, LIFE_WHEN_FULL))
    if key == NEWS and is_news_for_all and not is_void then
      redis.call('HSET', key, 'open', 1)
    end
  end
end

for index = 5, #KEYS do
  local key, life, data = KEYS[index], ARGV[2 * index + 1], ARGV[2 * index + 2]
  if not is_void then
    write(key, life, data)
  elseif is_awaited and life ~= '0' and (key == RECORD or key == NEWS) then
    write(NEWS, news_life, data)
  end
end
return is_void and 0 or 1
